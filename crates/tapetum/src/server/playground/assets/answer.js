// An answer as it streams: its text, the confidence of its tokens, and its timings.

import { counted, grouped, html } from "./dom.js";

/** The least probability of each shade but the darkest. The legend in index.html gives the same. */
const SHADES = [0.9, 0.6, 0.3];

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

/** A character can take several tokens, so `text` has as many `scores`. */
function shaded(text, scores) {
  const logprob = scores.reduce((sum, score) => sum + score.logprob, 0);
  const doubt = SHADES.filter((least) => Math.exp(logprob) < least).length;
  const likeliest = scores[0].top_logprobs.map((top) => `${percent(top.logprob)}  ${JSON.stringify(top.token)}`);
  const title = [`${percent(logprob)} likely`, "", ...likeliest].join("\n");
  return html("span", { "data-doubt": doubt, title }, text);
}

export class Answer {
  role = "assistant";
  text = "";
  pictures = [];

  #words = html("p", { class: "words", dir: "auto" });
  #figures = html("p", { class: "figures" });
  #unshownScores = [];
  #tokens = 0;
  #notes = [];
  #sentAt = performance.now();
  #firstAt;
  #lastAt;

  constructor(isJson) {
    this.#words.classList.toggle("json", isJson);
    const attributes = { class: "assistant", "aria-label": "Answer", "aria-busy": true };
    this.article = html("article", attributes, this.#words, this.#figures);
  }

  take({ choices: [choice], usage, images_shrunk_to_tokens: shrunkTo, videos_cut_to_frames: cutTo }) {
    if (choice && !choice.delta.role) this.#takeToken(choice); // The chunk with the role comes before any token.
    if (shrunkTo) this.#notes.push(`pictures shrunk to ${counted(shrunkTo, "token")}`);
    if (cutTo) this.#notes.push(`videos cut to ${counted(cutTo, "frame")}`);
    const cached = usage?.prompt_tokens_details.cached_tokens;
    if (cached) this.#notes.push(`${grouped(cached)} of ${counted(usage.prompt_tokens, "prompt token")} cached`);
    this.#showFigures();
  }

  #takeToken({ delta: { content }, logprobs, finish_reason: reason }) {
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
    this.#tokens += 1;
    if (reason === "length") this.#notes.push("cut off at the token limit");
    this.#unshownScores.push(...(logprobs?.content ?? []));
    if (!content) return;
    const shown = this.text ? content : content.replace(/^ /, ""); // Many models open with a space.
    const scores = this.#unshownScores.splice(0);
    this.text += content;
    this.#words.append(scores.length ? shaded(shown, scores) : shown);
  }

  #showFigures() {
    if (this.#tokens === 0) return;
    const decodingSeconds = (this.#lastAt - this.#firstAt) / 1000;
    const speed = decodingSeconds > 0 ? [`${((this.#tokens - 1) / decodingSeconds).toFixed(1)} tokens/s`] : [];
    const first = `First token in ${duration(this.#firstAt - this.#sentAt)}`;
    this.#figures.textContent = [first, ...speed, counted(this.#tokens, "token"), ...this.#notes].join(" · ");
  }

  end(note) {
    if (note) this.#notes.push(note);
    this.#showFigures();
    this.article.ariaBusy = false;
  }
}
