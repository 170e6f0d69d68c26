// Linked panes: three planes of one case, or one plane of each visit. They share a cursor and a zoom.

const MAX_ZOOM = 12;
const MISSING_LAYER_HINTS = {
  reference: "There is no reference",
  uncertainty: "Run zoo segment with --uncertainty to see this",
};

const view = {
  volume: null, // its grid is the frame of every point
  panes: [], // each with its `entry`, `volume`, `plane`, and `matrix` from the frame to its own
  activePane: null, // the pane that receives the keyboard
  point: [0, 0, 0],
  centre: [0, 0, 0],
  zoom: 1,
  selectedLesion: null,
  sequence: "flair",
  layers: { mask: true, reference: true, uncertainty: false, brain: true },
};

/** Return a pane's slice index in its file, and the sign of that index along the frame's axis. */
function getFileSlice({ volume, matrix, plane }, point = view.point) {
  const column = [...volume.toFile.toFloat64Array().subarray(4 * plane.through, 4 * plane.through + 3)];
  const axis = column.findIndex(Boolean);
  return { number: Math.round(transformPoint(volume.toFile.multiply(matrix), point)[axis]), sign: column[axis] };
}

function formatCaption(pane) {
  const missingSequence = !pane.volume.sequences[view.sequence] && `no ${query(`[data-sequence=${view.sequence}]`).textContent}`;
  return joinParts(pane.title, `${pane.plane.title} ${getFileSlice(pane).number}`, missingSequence);
}

/** Return a copy of `pane` with a new figure, canvas and caption. */
function createPaneFigure(pane) {
  const [canvas, caption] = [createElement("canvas", ""), createElement("span", "", formatCaption(pane))];
  Object.assign(canvas, { role: "img", ariaLabel: `${pane.plane.title} slice` });
  const figure = createElement("figure", "", createElement("figcaption", "", caption), createElement("div", "", canvas));
  return { ...pane, canvas, caption, figure };
}

/** Add a pane's slider, enlarge button and pointer handlers. */
function addPaneControls(pane) {
  pane.slider = Object.assign(createElement("input", ""), { type: "range", ariaLabel: `${pane.plane.title} slice number` });
  pane.slider.oninput = () => moveSlice(pane, pane.slider.value - getFrameSlice(pane).number);
  pane.figure.append(pane.slider);
  for (const type of ["focusin", "pointerdown"]) pane.figure.addEventListener(type, () => activatePane(pane));
  if (!pane.title) {
    pane.figure.id = pane.plane.title.toLowerCase();
    pane.enlargeButton = Object.assign(createElement("button", ""), { onclick: () => toggleEnlarged(pane) });
    pane.caption.after(pane.enlargeButton);
  }
  attachPointerHandlers(pane);
  return pane;
}

/** Replace the panes. `volume` defines the frame, and `layout` is "planes" or "visits". */
function showPanes(volume, panes, layout) {
  const plane = view.activePane?.plane;
  Object.assign(view, { volume, panes: [], selectedLesion: null });
  query("#planes").className = layout;
  query("#planes").replaceChildren();
  if (!volume) return;
  if (!panes.some((pane) => pane.volume.sequences[view.sequence])) view.sequence = Object.keys(volume.sequences)[0];
  view.panes = panes.map(createPaneFigure).map(addPaneControls);
  query("#planes").append(...view.panes.map((pane) => pane.figure));
  const ownPanes = view.panes.filter((pane) => pane.entry === current.entry);
  // A visit without slices has no pane, and must not pass its selection on to another visit.
  if (ownPanes.length) activatePane(ownPanes.find((pane) => pane.plane === plane) ?? ownPanes[0]);
  else view.activePane = view.panes[0];
  resetZoom();
}

function resetZoom() {
  Object.assign(view, { zoom: 1, centre: view.volume.shape.map((side) => (side - 1) / 2) });
}

/** Direct the keyboard to a pane. Among visits, this also selects its case for verdicts. */
function activatePane(activePane) {
  view.activePane = activePane;
  if (activePane.entry !== current.entry) {
    history.replaceState(null, "", formatHash(activePane.entry, "visits"));
    selectCase(activePane.entry);
  }
  for (const pane of view.panes) pane.figure.classList.toggle("active", pane === activePane);
}

function toggleEnlarged(pane) {
  activatePane(pane);
  if (pane.enlargeButton) query("#planes").classList.toggle("enlarged");
  renderViewer();
}

const clampToFrame = (point) => point.map((value, axis) => clamp(value, 0, view.volume.shape[axis] - 1));

function moveCursor(point) {
  view.point = clampToFrame(point.map(Math.round));
  renderViewer();
}

const getFrameSlice = ({ plane }, point) => getFileSlice({ plane, volume: view.volume, matrix: new DOMMatrix() }, point);

/** Move the cursor by `steps` slices. A positive step increases the file's slice index. */
function moveSlice(pane, steps) {
  activatePane(pane);
  moveCursor(view.point.with(pane.plane.through, view.point[pane.plane.through] + steps * getFrameSlice(pane).sign));
}

/** Multiply the zoom by `factor`, keeping the voxel `anchor` fixed on the screen. */
function zoomBy(factor, anchor = view.point) {
  const zoom = clamp(view.zoom * factor, 1, MAX_ZOOM);
  view.centre = clampToFrame(view.centre.map((value, axis) => anchor[axis] + ((value - anchor[axis]) * view.zoom) / zoom));
  view.zoom = zoom;
  if (zoom === 1 && factor < 1) resetZoom();
  renderViewer();
}

function panBy({ plane, canvas }, right, down) {
  const { dx, dy } = computeLayout(plane, getCanvasSize(canvas));
  view.centre[plane.across] -= right / dx;
  view.centre[plane.down] -= down / dy;
  view.centre = clampToFrame(view.centre);
  renderViewer();
}

/** Circle a lesion, and move the cursor into it. */
function selectLesion({ volume, matrix }, number) {
  view.selectedLesion = volume.lesions[number];
  const point = transformPoint(matrix.inverse(), view.selectedLesion.inside);
  if (view.zoom > 1) view.centre = point;
  moveCursor(point);
}

/** Update the controls, and draw every pane. */
function renderViewer() {
  if (!view.volume) return;
  const isAvailable = (kind, name) => view.panes.some((pane) => pane.volume[kind][name]);
  for (const button of queryAll("[data-sequence]")) {
    button.disabled = !isAvailable("sequences", button.dataset.sequence);
    setPressed(button, button.dataset.sequence === view.sequence);
  }
  for (const button of queryAll("[data-layer]")) {
    const { layer } = button.dataset;
    const shown = view.layers[layer] && isAvailable("maps", layer);
    button.disabled = !isAvailable("maps", layer);
    button.title = button.disabled ? MISSING_LAYER_HINTS[layer] : "";
    setPressed(button, shown);
    query(`[data-legend=${layer}]`)?.toggleAttribute("hidden", !shown);
  }
  query("[data-layer=brain]").hidden = !isAvailable("maps", "brain");
  for (const button of queryAll("[data-plane]")) setPressed(button, PLANES[button.dataset.plane] === view.activePane.plane);
  const { volume, matrix } = getCurrentCasePane() ?? view.activePane;
  queryAll("#lesions button").forEach((button, number) => setPressed(button, volume.lesions[number] === view.selectedLesion));
  const [voxel, mm] = [volume.toFile, volume.toMm].map((to) => transformPoint(to.multiply(matrix), view.point));
  query("#cursor").textContent = `Voxel ${voxel.map(Math.round).join(", ")} · ${mm.map((value) => value.toFixed(1)).join(", ")} mm`;
  for (const pane of view.panes) {
    const ends = [[0, 0, 0], view.volume.shape.map((side) => side - 1)].map((end) => getFrameSlice(pane, end).number);
    Object.assign(pane.slider, { min: Math.min(...ends), max: Math.max(...ends), value: getFrameSlice(pane).number });
    pane.caption.textContent = formatCaption(pane);
    if (pane.enlargeButton) pane.enlargeButton.textContent = query("#planes.enlarged") ? "Shrink" : "Enlarge";
  }
  for (const pane of view.panes) drawPane(pane);
}

for (const button of queryAll("[data-sequence], [data-layer]")) {
  button.onclick = () => {
    const { sequence, layer } = button.dataset;
    if (sequence) view.sequence = sequence;
    else view.layers[layer] = !view.layers[layer];
    renderViewer();
  };
}
for (const slider of queryAll("#adjustments input")) slider.oninput = renderViewer;
query("#reset").onclick = () => {
  for (const slider of queryAll("#adjustments input")) slider.value = slider.defaultValue;
  if (view.volume) resetZoom();
  renderViewer();
};
new ResizeObserver(renderViewer).observe(query("#planes"));
