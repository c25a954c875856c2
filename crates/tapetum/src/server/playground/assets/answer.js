// An answer as it streams: its reasoning, its text, its boxes and its timings.

import { copyText } from "./clipboard.js";
import { Source, scoredPiece } from "./confidence.js";
import { button, html, updateChildren } from "./dom.js";
import { format } from "./formatting.js";
import { Overlay } from "./overlay.js";
import { Timings } from "./timings.js";

const FORMAT_PAUSE_MS = 100;
const COPIED_MS = 1500;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Answer {
  role = "assistant";
  attachments = [];
  reasoning = "";
  text = "";

  #isJson;
  #isStreaming = true;
  /** The text as it came, with the score of each piece if there are any. */
  #pieces = [];
  #unshownScores = [];
  #timings = new Timings();
  #isFormatting = false;
  #isFormatted = false;
  /** The user's choice. Without one, shaded tokens are shown as they were written. */
  #wantsSource;

  #thoughts = html("p", { dir: "auto" });
  #summary = html("summary", {}, "Reasoning…");
  #fold = html("details", { class: "reasoning", hidden: "" }, this.#summary, this.#thoughts);
  #source = new Source();
  #formatted = html("div", { class: "formatted" });
  #words = html("div", { class: "words" });
  #overlay;
  #figures = html("p", { class: "figures" });
  #sourceButton = button("Source", () => this.#toggleSource(), { class: "quiet" });
  #copyButton = button("Copy", () => this.#copy(), { class: "quiet", "aria-label": "Copy the answer" });

  /** `isJson` says that a schema was sent. Any boxes are drawn on `pictures`. */
  constructor({ isJson, pictures }) {
    this.#isJson = isJson;
    this.#overlay = new Overlay(pictures);
    this.article = html(
      "article",
      { class: "assistant", "aria-label": "Answer", "aria-busy": true },
      this.#fold,
      html("div", { class: "content" }, this.#overlay.node, this.#words),
      this.#source.details,
      html("footer", {}, this.#figures, this.#sourceButton, this.#copyButton),
    );
    this.#showWords();
  }

  static restore(saved) {
    const answer = new Answer(saved);
    answer.#addReasoning(saved.reasoning);
    for (const piece of saved.pieces) answer.#addPiece(piece);
    answer.#figures.textContent = saved.figures;
    answer.#finish();
    return answer;
  }

  toJSON() {
    const figures = this.#figures.textContent;
    return {
      role: this.role,
      isJson: this.#isJson,
      pictures: this.#overlay.usedPictures,
      reasoning: this.reasoning,
      pieces: this.#source.hasScores ? this.#pieces : [{ text: this.text }],
      figures: this.#isStreaming ? `${figures} · stopped` : figures,
    };
  }

  get isEmpty() {
    return !this.text && !this.reasoning;
  }

  take(chunk) {
    this.#timings.take(chunk);
    this.#figures.textContent = this.#timings;
    const [choice] = chunk.choices;
    if (!choice) return;
    this.#unshownScores.push(...(choice.logprobs?.content ?? []));
    this.#addReasoning(choice.delta.reasoning);
    if (!choice.delta.content) return;
    this.#addPiece(scoredPiece(choice.delta.content, this.#unshownScores.splice(0)));
    this.#summary.textContent = "Reasoning";
    this.#format();
  }

  /** `note` says why it ended early, if it did. */
  end(note) {
    if (note) this.#timings.note(note);
    this.#figures.textContent = this.#timings;
    this.#finish();
  }

  #finish() {
    this.#isStreaming = false;
    this.#summary.textContent = "Reasoning";
    this.#format();
  }

  #addReasoning(text) {
    if (!text) return;
    this.#thoughts.append(this.reasoning ? text : text.trimStart());
    this.reasoning += text;
    this.#fold.hidden = false;
  }

  #addPiece(piece) {
    // Many models open with a space.
    this.#source.add(this.text ? piece : { ...piece, text: piece.text.replace(/^ /, "") });
    this.#pieces.push(piece);
    this.text += piece.text;
  }

  /** One request runs at a time, and the last has the whole text. A text that cannot be formatted shows as it is. */
  async #format() {
    if (this.#isFormatting) return;
    this.#isFormatting = true;
    let isFinal;
    let text;
    do {
      isFinal = !this.#isStreaming;
      text = this.text;
      this.#overlay.update(text);
      const blocks = text ? await format(text, this.#isJson).catch(() => null) : null;
      if (blocks) updateChildren(this.#formatted, blocks);
      this.#isFormatted = Boolean(blocks?.length);
      this.#showWords();
      if (this.#isStreaming) await pause(FORMAT_PAUSE_MS);
    } while (text !== this.text || (!isFinal && !this.#isStreaming));
    this.#isFormatting = false;
    this.article.setAttribute("aria-busy", this.#isStreaming);
  }

  get #showsSource() {
    return !this.#isFormatted || (this.#wantsSource ?? this.#source.hasScores);
  }

  #showWords() {
    const shown = this.#showsSource ? this.#source.node : this.#formatted;
    if (!shown.parentNode) this.#words.replaceChildren(shown);
    this.#source.details.hidden = !this.#showsSource;
    this.#sourceButton.setAttribute("aria-pressed", this.#showsSource);
    this.#sourceButton.hidden = !this.#isFormatted;
    this.#copyButton.hidden = !this.text;
  }

  #toggleSource() {
    this.#wantsSource = !this.#showsSource;
    this.#showWords();
  }

  async #copy() {
    this.#copyButton.textContent = copyText(this.text.trim()) ? "Copied" : "Not allowed";
    await pause(COPIED_MS);
    this.#copyButton.textContent = "Copy";
  }
}
