// Mouse, trackpad and touch input on a pane.

// A wheel's notch is more than this, and moves one slice. A trackpad sends many small amounts.
const WHEEL_PIXELS_PER_SLICE = 50;
const WHEEL_PIXELS_PER_LINE = 20;

/** Return the frame voxel at a canvas position. */
function pixelToVoxel({ plane, canvas }, [x, y]) {
  const { left, top, dx, dy } = computeLayout(plane, getCanvasSize(canvas));
  return view.point.with(plane.across, (x - left) / dx - 0.5).with(plane.down, (y - top) / dy - 0.5);
}

/** Make a pane respond to the wheel, dragging, pinching and double-clicking. */
function attachPointerHandlers(pane) {
  const { canvas } = pane;
  const activePointers = new Map();
  let wheelDelta = 0;
  let isPinching = false;
  const getPointerPosition = (event) => [event.offsetX, event.offsetY];

  canvas.onwheel = (event) => {
    event.preventDefault();
    activatePane(pane);
    const [right, down] = [event.deltaX, event.deltaY].map((delta) => delta * (event.deltaMode ? WHEEL_PIXELS_PER_LINE : 1));
    // Browsers report a pinch on a trackpad as the wheel with Ctrl.
    if (event.ctrlKey || event.metaKey) return zoomBy(2 ** (-clamp(down, -25, 25) / 70), pixelToVoxel(pane, getPointerPosition(event)));
    if (event.shiftKey) return panBy(pane, -right, -down);
    wheelDelta = (wheelDelta * down < 0 ? 0 : wheelDelta) + down;
    if (Math.abs(wheelDelta) < WHEEL_PIXELS_PER_SLICE) return;
    moveSlice(pane, -Math.sign(wheelDelta));
    wheelDelta = 0;
  };

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    activePointers.set(event.pointerId, getPointerPosition(event));
    isPinching = activePointers.size > 1;
    // A touch may begin a pinch, so it moves the cursor only when it ends.
    if (event.pointerType !== "touch") canvas.onpointermove(event);
  };
  canvas.onpointermove = (event) => {
    if (!activePointers.has(event.pointerId)) return;
    const [previous, position] = [activePointers.get(event.pointerId), getPointerPosition(event)];
    const other = [...activePointers].find(([id]) => id !== event.pointerId)?.[1];
    activePointers.set(event.pointerId, position);
    if (other) {
      const getPinchDistance = ([x, y]) => Math.max(Math.hypot(x - other[0], y - other[1]), 1);
      const centre = previous.map((value, axis) => (value + other[axis]) / 2);
      zoomBy(getPinchDistance(position) / getPinchDistance(previous), pixelToVoxel(pane, centre));
      panBy(pane, (position[0] - previous[0]) / 2, (position[1] - previous[1]) / 2);
    } else if (event.shiftKey || event.buttons > 1) {
      panBy(pane, position[0] - previous[0], position[1] - previous[1]);
    } else if (!isPinching) {
      moveCursor(pixelToVoxel(pane, position));
    }
  };
  canvas.onpointerup = (event) => {
    if (event.pointerType === "touch") canvas.onpointermove(event);
    activePointers.delete(event.pointerId);
  };
  canvas.onpointercancel = (event) => activePointers.delete(event.pointerId);
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.ondblclick = () => zoomBy(view.zoom > 1 ? 0 : 2.2);
}
