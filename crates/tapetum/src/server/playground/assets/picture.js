// A picture, a document or a clip of the conversation, drawn as the model sees it.

import { counted, html, svg } from "./dom.js";

const area = (view) => view.width * view.height;

const largestFirst = (views) => views.toSorted((a, b) => area(b) - area(a));

const shownOf = (shown, all) => (shown < all ? `, ${shown} shown` : "");

/** `place` says where in a document or a clip it is. */
function drawView({ width, height, image, tiles }, place) {
  const label = `${place ? `${place} · ` : ""}${width}×${height} · ${counted(tiles.length, "tile")}`;
  const grid = tiles.map(([x, y, width, height]) => `M${x} ${y}h${width}v${height}h${-width}z`).join("");
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "aria-label": `The model sees ${label}` },
    svg("image", { href: image, width, height, preserveAspectRatio: "none" }),
    svg("path", { class: "edge", d: grid }),
    svg("path", { class: "line", d: grid }),
  );
  return html("div", { class: "view" }, drawing, html("span", {}, label));
}

/** Each of these gives the caption and the drawings of one kind of medium. */
function ofPicture({ width, height, views }) {
  return { caption: `${width}×${height}`, drawings: largestFirst(views).map((view) => drawView(view)) };
}

function ofPages(pages) {
  const drawn = pages.filter(({ views }) => views.length > 0);
  const drawings = drawn.map(({ page, views }) => drawView(largestFirst(views)[0], `Page ${page}`));
  return { caption: counted(pages.length, "page") + shownOf(drawn.length, pages.length), drawings };
}

function ofClip({ width, height, frames, views }) {
  // A frame may have a thumbnail too, which is left out as a page's is.
  const shown = [...Map.groupBy(views, (view) => view.seconds).values()].map((own) => largestFirst(own)[0]);
  const drawings = shown.map((view) => drawView(view, `${view.seconds.toFixed(1)} s`));
  return { caption: `${width}×${height} · ${counted(frames, "frame")}${shownOf(shown.length, frames)}`, drawings };
}

export class Picture {
  #views = html("div", { class: "views" });
  #size = html("span", { class: "size" });
  #cost = html("span", { class: "cost" });

  /** `url` holds the file's own bytes: the browser never decodes or resizes what is sent. */
  constructor(name, kind, url, onRemove) {
    Object.assign(this, { name, kind, url, tokens: 0 });
    const remove = html("button", { type: "button", class: "remove", "aria-label": `Remove ${name}` }, "×");
    remove.addEventListener("click", () => onRemove(this));
    const title = html("span", { class: "name", title: name }, name);
    const caption = html("figcaption", {}, title, this.#size, this.#cost, remove);
    this.figure = html("figure", { "aria-busy": true }, caption, this.#views);
  }

  /** `previews` are its own among the `pictures` of `ui/preview`: one, or one for each page. */
  draw(previews) {
    const [first] = previews;
    const { caption, drawings } = first.page ? ofPages(previews) : first.frames ? ofClip(first) : ofPicture(first);
    this.tokens = previews.reduce((sum, preview) => sum + preview.tokens, 0);
    this.#size.textContent = caption;
    this.#cost.textContent = counted(this.tokens, "token");
    this.#views.classList.toggle("sequence", Boolean(first.page || first.frames));
    this.#views.replaceChildren(...drawings);
    this.figure.ariaBusy = false;
  }

  erase() {
    this.tokens = 0;
    for (const part of [this.#size, this.#cost, this.#views]) part.replaceChildren();
    this.figure.ariaBusy = false;
  }
}
