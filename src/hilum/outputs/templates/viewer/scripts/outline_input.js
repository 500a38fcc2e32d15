// Turns pointer and keyboard gestures into edits of outlines. The keyboard acts at the center of the viewport.

const GRAB_DISTANCE = 8; // CSS pixels
const CROSSHAIR_STEP = 16; // CSS pixels
const DRAWING_HELP = "Drag round an area, or click its corners. By keyboard: arrows move the crosshair, Space adds a corner, Enter closes.";
const TOOL_HELP = {
  pan: "Drag to move, and scroll to zoom.",
  draw: DRAWING_HELP,
  erase: DRAWING_HELP,
  edit: "Click an outline, and drag a vertex or an edge. By keyboard: Space selects, and then takes or drops a vertex.",
};

function findNearestPointOnEdge(point, start, end) {
  const edge = [end[0] - start[0], end[1] - start[1]];
  const position = ((point[0] - start[0]) * edge[0] + (point[1] - start[1]) * edge[1]) / (edge[0] ** 2 + edge[1] ** 2 || 1);
  return start.map((value, axis) => value + clamp(position, 0, 1) * edge[axis]);
}

/** The vertex of `outline` within `maxDistance` of `point`. One is inserted if only an edge is that near. */
function grabVertex(outline, point, maxDistance) {
  const nearestVertex = findNearestVertex(outline, point);
  if (getDistance(nearestVertex, point) <= maxDistance) return nearestVertex;
  for (const ring of outline.rings) {
    for (const [index, end] of ring.entries()) {
      const edgePoint = findNearestPointOnEdge(point, ring.at(index - 1), end);
      if (getDistance(edgePoint, point) > maxDistance) continue;
      ring.splice(index, 0, edgePoint);
      return edgePoint;
    }
  }
}

function getRingArea(ring) {
  return Math.abs(ring.reduce((sum, [x, y], index) => sum + ring.at(index - 1)[0] * y - x * ring.at(index - 1)[1], 0)) / 2;
}

/** Connect the outlining controls. Returns the handler of their keys, for `Viewport.connectControls`. */
function connectOutlineInput(editor, viewport) {
  const classSelect = getElement("outline-class");
  const getCenter = () => viewport.size.map((length) => length / 2);
  const hitTestContext = createElement("canvas").getContext("2d");
  let isHoldingVertex = false; // with the keyboard
  let hasRequestedNetwork = false;

  function setTool(tool) {
    Object.assign(editor, { tool, draft: [], selection: null });
    isHoldingVertex = false;
    viewport.element.dataset.tool = tool;
    for (const button of getElement("outline-tools").children) button.ariaPressed = button.dataset.tool === tool;
    getElement("outline-help").textContent = TOOL_HELP[tool];
    viewport.requestDraw();
    if (tool === "pan") return;
    viewport.element.focus();
    // The network loads while the reader draws. The preview reports any error.
    if (!hasRequestedNetwork) postJson("/api/preview-network", READER).catch(() => {});
    hasRequestedNetwork = true;
  }

  /** Take a vertex of the selected outline, and return it; or else select the smallest outline at `screenPoint`. */
  function selectAt(screenPoint) {
    const vertex = editor.selection && grabVertex(editor.selection.outline, editor.toOutlinePoint(screenPoint), GRAB_DISTANCE / viewport.scale);
    if (vertex) return (editor.selection.vertex = vertex);
    const [outline] = editor.outlines
      .filter(({ rings }) => hitTestContext.isPointInPath(editor.createPath(rings), ...screenPoint, "evenodd"))
      .sort((first, second) => getRingArea(first.rings[0]) - getRingArea(second.rings[0]));
    editor.selection = outline ? { outline } : null;
    if (outline) classSelect.value = outline.name;
  }

  function moveSelectedVertex(screenPoint) {
    editor.selection?.vertex?.splice(0, 2, ...editor.toOutlinePoint(screenPoint));
    viewport.requestDraw();
  }

  function startEditing(event) {
    if (!selectAt(viewport.getEventPoint(event))) return viewport.trackPan(event);
    let hasMoved = false;
    const moveVertex = (_offset, point) => {
      hasMoved = true;
      moveSelectedVertex(point);
    };
    viewport.trackDrag(event, moveVertex, () => hasMoved && editor.selection && editor.saveSelection());
  }

  /** A click adds a corner, and closes the ring at its start. A drag draws freehand, and closes it on release. */
  function startDrawing(event) {
    const isNear = (point, vertex) => vertex && getDistance(point, editor.toScreen(vertex)) < GRAB_DISTANCE;
    const addPoint = (point) => isNear(point, editor.draft.at(-1)) || editor.draft.push(editor.toOutlinePoint(point));
    const startPoint = viewport.getEventPoint(event);
    if (editor.draft.length > 2 && isNear(startPoint, editor.draft[0])) return editor.finishDraft();
    addPoint(startPoint);
    const clickedCount = editor.draft.length;
    const extendDraft = (_offset, point) => {
      addPoint(point);
      viewport.requestDraw();
    };
    viewport.trackDrag(event, extendDraft, () => editor.draft.length > clickedCount + 1 && editor.finishDraft());
  }

  function applyClass() {
    if (!editor.selection || editor.selection.outline.name === classSelect.value) return;
    Object.assign(editor.selection.outline, { name: classSelect.value, color: editor.classColors.get(classSelect.value) });
    editor.saveSelection();
  }

  function pressSpace() {
    if (editor.tool !== "edit") return editor.draft.push(editor.toOutlinePoint(getCenter()));
    if (isHoldingVertex && editor.selection) editor.saveSelection();
    isHoldingVertex = !isHoldingVertex && Boolean(selectAt(getCenter()));
  }

  function moveCrosshair(direction) {
    viewport.panBy(direction.map((sign) => sign * CROSSHAIR_STEP));
    if (isHoldingVertex) moveSelectedVertex(getCenter());
  }

  const commands = {
    m: () => setTool("pan"),
    d: () => setTool("draw"),
    e: () => setTool("edit"),
    x: () => setTool("erase"),
    u: () => editor.undoLastEdit(),
    p: () => editor.setPreviewEnabled(!editor.isPreviewEnabled),
    delete: () => editor.deleteSelection(),
    backspace: () => (editor.draft.length ? editor.draft.pop() : editor.deleteSelection()),
  };

  function findCommand({ key, target, shiftKey }) {
    if (editor.tool !== "pan" && target === viewport.element) {
      const direction = getOwnProperty(ARROW_DIRECTIONS, key);
      if (direction && !shiftKey) return () => moveCrosshair(direction);
      if (key === " ") return pressSpace;
      if (key === "Enter") return () => editor.finishDraft();
      if (key === "Escape" && editor.draft.length) return () => (editor.draft = []);
    }
    if (/^[1-9]$/.test(key) && key <= classSelect.length) {
      return () => {
        classSelect.selectedIndex = key - 1;
        applyClass();
      };
    }
    return getOwnProperty(commands, key.toLowerCase());
  }

  function runCommand(command) {
    if (editor.slide) command();
    viewport.requestDraw();
  }

  for (const button of getElement("outline-tools").children) button.onclick = () => setTool(button.dataset.tool);
  const keysByButton = { "delete-outline": "delete", "undo-outline": "u", preview: "p" };
  for (const [id, key] of Object.entries(keysByButton)) getElement(id).onclick = () => runCommand(commands[key]);
  classSelect.onchange = () => runCommand(applyClass);
  getElement("add-class").onsubmit = (event) => {
    event.preventDefault();
    const typedName = getElement("new-class").value.trim();
    if (!typedName) return;
    // Training joins names that differ only in letter case.
    const name = [...editor.classColors.keys()].find((other) => other.toLowerCase() === typedName.toLowerCase()) ?? typedName;
    editor.addClasses([[name]]);
    classSelect.value = name;
    event.target.reset();
    if (editor.tool !== "draw") setTool("draw");
    viewport.element.focus();
  };
  viewport.element.onpointerdown = (event) =>
    runCommand(() => {
      if (editor.tool === "pan" || event.button || event.shiftKey) viewport.trackPan(event);
      else if (editor.tool === "edit") startEditing(event);
      else startDrawing(event);
    });
  viewport.element.ondblclick = () => runCommand(() => editor.finishDraft());
  setTool("pan");

  return (event) => {
    const command = findCommand(event);
    if (command && (!event.repeat || event.key.startsWith("Arrow"))) runCommand(command);
    return Boolean(command);
  };
}
