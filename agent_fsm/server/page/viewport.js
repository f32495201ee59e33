// Zooming and panning a chart. Left alone it fits its panel, but never shrinks past reading.

const STEP = 1.25;
/** At this scale a chart's smallest text is 9 px. charts.css has the same number. */
const LEGIBLE = 0.9;
/** A little less is worth it, if that shows the whole chart. */
const TOLERABLE = 0.8;
const [SMALLEST, LARGEST] = [0.1, 3];

const clamp = (low, value, high) => Math.max(low, Math.min(value, high));

export class Viewport {
  /** The scale that the user chose, or null. */
  #zoom = null;
  #scale = 1;
  #svg = null;
  #followed = null;

  constructor(section) {
    const stage = section.querySelector(".stage");
    Object.assign(this, { section, stage });
    const actions = {
      out: () => this.#zoomTo(this.#scale / STEP),
      in: () => this.#zoomTo(this.#scale * STEP),
      fit: () => this.#zoomTo(this.#fitting),
      enlarge: () => (document.fullscreenElement ? document.exitFullscreen() : section.requestFullscreen()),
    };
    for (const button of section.querySelectorAll("[name]")) button.onclick = actions[button.name];
    section.onfullscreenchange = () => this.#reset();
    stage.onwheel = (event) => {
      if (!(event.ctrlKey || event.metaKey)) return; // A pinch on a touchpad comes with Ctrl.
      event.preventDefault();
      this.#zoomTo(this.#scale * STEP ** clamp(-1, -event.deltaY / 50, 1), event);
    };
    stage.onpointerdown = ({ pointerType, pointerId, x, y }) => {
      const frame = stage.getBoundingClientRect();
      const isOnScrollbar = x - frame.x > stage.clientWidth || y - frame.y > stage.clientHeight;
      if (pointerType === "mouse" && !isOnScrollbar) stage.setPointerCapture(pointerId);
    };
    stage.onpointermove = ({ pointerId, movementX, movementY }) => {
      if (stage.hasPointerCapture(pointerId)) stage.scrollBy(-movementX, -movementY);
    };
    new ResizeObserver(() => this.#layOut()).observe(stage, { box: "border-box" });
  }

  show(svg) {
    this.#svg = svg;
    this.stage.replaceChildren(svg);
    this.section.style.setProperty("--height", `${svg.viewBox.baseVal.height}px`);
    this.#reset();
  }

  /** Keep a state in sight. The user may pan away from it until there is another. */
  follow(node) {
    if (node === this.#followed) return;
    this.#followed = node;
    this.#reveal();
  }

  get #fitting() {
    const { width, height } = this.#svg.viewBox.baseVal;
    return Math.min((this.stage.offsetWidth - 1) / width, (this.stage.offsetHeight - 1) / height);
  }

  #reset() {
    this.#zoom = null;
    this.#layOut();
  }

  #layOut() {
    if (!this.#svg) return;
    const { width, height } = this.#svg.viewBox.baseVal;
    const whole = Math.min(this.#fitting, document.fullscreenElement ? 2 : 1.1);
    this.#scale = this.#zoom ?? (whole >= TOLERABLE ? whole : LEGIBLE);
    Object.assign(this.#svg.style, { width: `${width * this.#scale}px`, height: `${height * this.#scale}px` });
    if (this.#zoom === null) this.#reveal();
  }

  #reveal() {
    if (!this.#followed?.isConnected) return;
    const [node, frame] = [this.#followed.getBoundingClientRect(), this.stage.getBoundingClientRect()];
    const way = (start, end) => {
      const isInSight = node[start] >= frame[start] && node[end] <= frame[end];
      return isInSight ? 0 : (node[start] + node[end] - frame[start] - frame[end]) / 2;
    };
    this.stage.scrollBy(way("left", "right"), way("top", "bottom"));
  }

  /** The part of the chart that is under a point, by default the middle, stays there. */
  #zoomTo(scale, point) {
    if (!this.#svg) return;
    const [frame, before] = [this.stage.getBoundingClientRect(), this.#svg.getBoundingClientRect()];
    const [x, y] = [point?.x ?? frame.x + frame.width / 2, point?.y ?? frame.y + frame.height / 2];
    this.#zoom = clamp(Math.min(SMALLEST, this.#fitting), scale, LARGEST);
    this.#layOut();
    const after = this.#svg.getBoundingClientRect();
    const growth = after.width / before.width;
    this.stage.scrollBy(after.x + (x - before.x) * growth - x, after.y + (y - before.y) * growth - y);
  }
}
