// Keyboard shortcuts. A button's shortcut is its `data-key` attribute.

const ARROW_DIRECTIONS = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] };
const PAN_PIXELS = 30;
const VIEWER_SHORTCUTS = {
  "+": () => zoomBy(1.25),
  "=": () => zoomBy(1.25),
  "-": () => zoomBy(0.8),
  e: () => toggleEnlarged(view.activePane),
  l: selectNextLesion,
};

for (const button of queryAll("[data-key]")) button.ariaKeyShortcuts = button.dataset.key;

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || query("#cases").hidden) return;
  if (event.target.matches("[type=search], [type=text], select")) {
    if (["Enter", "Escape"].includes(event.key) && event.target.matches("input")) {
      if (event.target.matches("#filter")) openFirstMatch();
      event.target.blur();
    }
    return;
  }
  const direction = ARROW_DIRECTIONS[event.key];
  if (direction && event.target.matches("#adjustments input")) return;
  const key = event.key.toLowerCase();
  const button = queryAll("[data-key]").find((button) => button.dataset.key === key);
  if (direction && view.volume) {
    const [right, down] = direction;
    if (event.shiftKey) panBy(view.activePane, -right * PAN_PIXELS, -down * PAN_PIXELS);
    else moveSlice(view.activePane, right - down);
  } else if (VIEWER_SHORTCUTS[key] && view.volume) {
    VIEWER_SHORTCUTS[key]();
  } else if (key === "t") {
    query("#note").focus();
  } else if (button?.offsetParent && !(event.repeat && button.dataset.verdict)) {
    button.click();
  } else {
    return;
  }
  // A focused slice slider would otherwise move a second time.
  event.preventDefault();
};
