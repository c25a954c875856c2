// Drawings of a file as the model sees it, made from its `pictures` in a preview: one, or one for each page.

import { byId, counted, html, svg } from "./dom.js";

const area = (view) => view.width * view.height;

const largestFirst = (views) => views.toSorted((a, b) => area(b) - area(a));

/** Any other view is a thumbnail. */
export const mainView = (views) => largestFirst(views)[0];

const shownOf = (shown, all) => (shown < all ? `, ${shown} shown` : "");

/** `place` says where in a document or a clip it is. */
function drawView({ width, height, image, tiles }, place) {
  const size = `${width}×${height} · ${counted(tiles.length, "tile")}`;
  const label = place ? `${place} · ${size}` : size;
  const grid = tiles.map(([x, y, width, height]) => `M${x} ${y}h${width}v${height}h${-width}z`).join("");
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "aria-label": `The model sees ${label}` },
    svg("image", { href: image ?? "", width, height, preserveAspectRatio: "none" }),
    svg("path", { class: "edge", d: grid }),
    svg("path", { class: "line", d: grid }),
  );
  const caption = html("span", {}, html("span", { class: "geometry" }, place ? ` · ${size}` : size));
  if (place) caption.prepend(place);
  return html("span", { class: "view" }, drawing, caption);
}

function ofPicture({ width, height, views }) {
  return { caption: `${width}×${height}`, drawings: largestFirst(views).map((view) => drawView(view)) };
}

function ofPages(pages) {
  const drawn = pages.filter(({ views }) => views.length > 0);
  const drawings = drawn.map(({ page, views }) => drawView(mainView(views), `Page ${page}`));
  return { caption: counted(pages.length, "page") + shownOf(drawn.length, pages.length), drawings };
}

function ofClip({ width, height, frames, views }) {
  const shown = [...Map.groupBy(views, (view) => view.seconds).values()].map(mainView);
  const drawings = shown.map((view) => drawView(view, `${view.seconds.toFixed(1)} s`));
  return { caption: `${width}×${height} · ${counted(frames, "frame")}${shownOf(shown.length, frames)}`, drawings };
}

/** Gives a caption and the drawings. */
export function drawFile(previews) {
  const [first] = previews;
  if (first.page) return ofPages(previews);
  return first.frames ? ofClip(first) : ofPicture(first);
}

/** Shows copies of drawings at their full size, over the page. */
export function enlarge(title, drawings) {
  byId("viewer-title").textContent = title;
  byId("viewer-drawings").replaceChildren(...[...drawings].map((drawing) => drawing.cloneNode(true)));
  byId("viewer").showModal();
}

// Only a click on the backdrop has the dialog itself for its target.
byId("viewer").addEventListener("click", ({ target }) => {
  if (target === byId("viewer")) target.close();
});
