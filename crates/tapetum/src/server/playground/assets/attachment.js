// A picture, a document or a clip of the conversation, and the card that shows it.

import { button, counted, html } from "./dom.js";
import { drawFile, enlarge } from "./drawings.js";
import { kindOf, readFile } from "./files.js";

export const totalTokens = (previews) => previews.reduce((sum, preview) => sum + preview.tokens, 0);

export class Attachment {
  /** Its own among the `pictures` of a preview. Once it is sent, they stay as they were. */
  previews = [];
  /** Why it cannot be sent, if so. */
  refusal;
  /** It settles once there is a `url` or a `refusal`. */
  whenRead = Promise.resolve();

  #views = button("", () => this.#enlarge(), { class: "views" });
  #size = html("span", { class: "size" });
  #cost = html("span", { class: "cost" });

  /** `url` holds the file's own bytes: the browser never decodes or resizes what is sent. */
  constructor({ name, kind, url, previews = [] }) {
    this.name = name;
    this.kind = kind;
    this.url = url;
    this.removeButton = html("button", { type: "button", class: "remove", "aria-label": `Remove ${name}` }, "×");
    this.#views.setAttribute("aria-label", `Enlarge ${name}`);
    const title = html("figcaption", {}, html("span", { class: "name", title: name }, name), this.removeButton);
    const facts = html("div", { class: "facts" }, this.#cost, this.#size);
    this.figure = html("figure", {}, title, this.#views, facts);
    if (previews.length > 0) this.draw(previews);
    else this.erase();
  }

  static ofFile(file) {
    const attachment = new Attachment({ name: file.name, kind: kindOf(file) });
    attachment.whenRead = readFile(file).then(
      (url) => (attachment.url = url),
      (error) => attachment.refuse(error.message),
    );
    return attachment;
  }

  toJSON() {
    return { name: this.name, kind: this.kind, url: this.url, previews: this.previews };
  }

  draw(previews) {
    const { caption, drawings } = drawFile(previews);
    this.previews = previews;
    this.#show(caption, counted(totalTokens(previews), "token"), drawings);
    this.#views.classList.toggle("sequence", Boolean(previews[0].page || previews[0].frames));
  }

  /** Forgets its drawings, its cost and any refusal. */
  erase() {
    this.previews = [];
    this.refusal = undefined;
    this.#show("", "", []);
  }

  refuse(reason) {
    this.previews = [];
    this.refusal = reason;
    this.#show("", "Left out", []);
  }

  #show(size, cost, drawings) {
    this.#size.textContent = size;
    this.#cost.textContent = cost;
    this.#views.replaceChildren(...drawings);
    this.#views.disabled = drawings.length === 0;
    this.figure.classList.toggle("refused", this.refusal !== undefined);
    this.figure.setAttribute("aria-busy", cost === "");
  }

  #enlarge() {
    enlarge([this.name, this.#size.textContent, this.#cost.textContent].join(" · "), this.#views.children);
  }
}
