// Axes and points that all charts share.

/** Append an SVG chart with a y-axis. Return it with its coordinate functions, `addLabel` and `addPoint`. */
function createChart(parent, title, scale, height = 280) {
  const [left, right, top, bottom] = [56, 306, 36, height - 44];
  const svg = appendSvgElement(parent, "svg", { viewBox: `0 0 320 ${height}`, role: "img", "aria-label": title });
  const x = (fraction) => left + fraction * (right - left);
  const y = (value) => bottom - scale.fraction(value) * (bottom - top);
  appendSvgElement(svg, "text", { x: 12, y: 20, class: "title" }, title);
  for (const tick of scale.ticks) {
    appendSvgElement(svg, "line", { x1: x(0), x2: x(1), y1: y(tick), y2: y(tick) });
    appendSvgElement(svg, "text", { x: x(0) - 6, y: y(tick) + 4, "text-anchor": "end" }, tick === Infinity ? "penalty" : tick);
  }
  const addLabel = (position, text, line = 1) =>
    appendSvgElement(svg, "text", { x: x(position), y: bottom + 17 * line, "text-anchor": "middle" }, text);
  // Clicking a point opens its case.
  const addPoint = (entry, position, value, colour, { r = 3.5, hollow = false } = {}) => {
    const circle = appendSvgElement(svg, "circle", { cx: x(position), cy: y(value), r, fill: colour, stroke: colour });
    circle.classList.toggle("hollow", hollow);
    appendSvgElement(circle, "title", {}, `${entry.id}: ${value === Infinity ? "penalty" : +value.toFixed(3)}`);
    circle.onclick = () => navigateToCase(entry);
  };
  return { svg, x, y, addLabel, addPoint };
}

/** Return a scale from zero to a round number of at least `maximum`. */
function createLinearScale(maximum) {
  const power = 10 ** Math.floor(Math.log10((maximum || 1) / 3));
  const step = power * [1, 2, 5, 10].find((times) => 3 * times * power >= maximum);
  const count = Math.ceil(maximum / step) || 1;
  const ticks = Array.from({ length: count + 1 }, (_, i) => +(i * step).toPrecision(3));
  return { ticks, fraction: (value) => value / (count * step) };
}
