// Draws an answer's boxes on the picture that it is about.

import { findBoxes } from "./boxes.js";
import { button, html, updateChildren } from "./dom.js";
import { enlarge } from "./drawings.js";

/** A model that does not locate in pixels counts each side from 0 to 1,000. */
const THOUSANDTHS = [1000, 1000];
/** answer.css has this many. */
const COLOURS = 8;
/** More names than this would hide the picture, so they are only in the legend. */
const MAX_NAMED_BOXES = 12;

/** Gives the edges as percentages of the picture. Models now and then swap two corners, or overshoot a side. */
function edges(coordinates, [width, height]) {
  const [x1, y1, x2 = x1, y2 = y1] = coordinates;
  const percent = (value, side) => Math.min(Math.max((100 * value) / side, 0), 100);
  return {
    left: percent(Math.min(x1, x2), width),
    top: percent(Math.min(y1, y2), height),
    right: percent(Math.max(x1, x2), width),
    bottom: percent(Math.max(y1, y2), height),
  };
}

function drawBox({ label, coordinates, extent }, picture, colour) {
  const { left, top, right, bottom } = edges(coordinates, extent ?? picture.extent ?? THOUSANDTHS);
  const kind = coordinates.length === 2 ? "box point" : "box";
  const box = html("span", { class: kind, "data-colour": colour, title: label });
  Object.assign(box.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
  // A name stands above its box and runs to the right, where there is room for that.
  box.classList.toggle("at-top", top < 8);
  box.classList.toggle("at-right", left > 70);
  return box;
}

export class Overlay {
  #pictures;
  #boxes = [];
  #image = html("img", { alt: "" });
  #marks = html("span");
  #canvas = html("span", { class: "canvas" }, this.#image, this.#marks);
  #legend = html("ul", { class: "legend" });
  #choice = html("select", { "aria-label": "Picture of the boxes" });

  /** An answer does not say which of several `pictures` it means, so the user can choose. */
  constructor(pictures) {
    this.#pictures = pictures;
    this.#choice.append(...pictures.map(({ name }) => new Option(name)));
    this.#choice.hidden = pictures.length < 2;
    this.#choice.addEventListener("change", () => this.#draw());
    const open = button(this.#canvas, () => enlarge(this.#choice.value, [this.#canvas]), {
      class: "views",
      "aria-label": "Enlarge the picture with the answer's boxes",
    });
    this.node = html("div", { class: "overlay", hidden: "" }, open, this.#legend, this.#choice);
  }

  /** Only an answer that has boxes needs its pictures again. */
  get usedPictures() {
    return this.node.hidden ? [] : this.#pictures;
  }

  update(text) {
    if (this.#pictures.length === 0) return;
    this.#boxes = findBoxes(text);
    this.node.hidden = this.#boxes.length === 0;
    if (!this.node.hidden) this.#draw();
  }

  #draw() {
    const index = this.#choice.selectedIndex;
    const picture = this.#pictures[index];
    if (picture.image && this.#image.getAttribute("src") !== picture.image) this.#image.src = picture.image;
    // The model's view may be stretched, and is shown in the shape of the original.
    for (const node of [this.node, this.#canvas]) node.style.setProperty("--aspect", picture.width / picture.height);

    const boxes = this.#boxes.filter(({ page }) => page === undefined || page === index);
    const labels = [...new Set(boxes.map(({ label }) => label))];
    const colourOf = (label) => labels.indexOf(label) % COLOURS;
    const isNamed = boxes.length <= MAX_NAMED_BOXES && !boxes.some(({ isLayout }) => isLayout);
    const draw = (box) => {
      const node = drawBox(box, picture, colourOf(box.label));
      if (isNamed && box.label) node.append(html("span", { dir: "auto" }, box.label));
      return node;
    };
    updateChildren(this.#marks, boxes.map(draw));
    const entry = (label) => html("li", { "data-colour": colourOf(label), dir: "auto" }, label);
    updateChildren(this.#legend, isNamed ? [] : labels.filter(Boolean).map(entry));
  }
}
