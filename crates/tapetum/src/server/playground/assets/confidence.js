// An answer's text as the model wrote it, with each token shaded by its probability if that was asked for.

import { html } from "./dom.js";

/** The least probability of each shade but the darkest. The legend in index.html gives the same. */
const SHADES = [0.9, 0.6, 0.3];

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

const byteLength = (text) => new TextEncoder().encode(text).length;

/** A character can take several tokens. Scores before those of `text` belong to reasoning or to hidden marks. */
export function scoredPiece(text, scores) {
  let first = scores.length;
  for (let bytes = 0; first > 0 && bytes < byteLength(text); bytes += scores[first].bytes.length) first -= 1;
  const own = scores.slice(first);
  if (own.length === 0) return { text };
  const logprob = own.reduce((sum, score) => sum + score.logprob, 0);
  return { text, logprob, likeliest: own[0].top_logprobs.map((top) => [top.token, top.logprob]) };
}

function shaded({ text, logprob, likeliest }) {
  const doubt = SHADES.filter((least) => Math.exp(logprob) < least).length;
  const others = likeliest.map(([token, logprob]) => `${JSON.stringify(token)} ${percent(logprob)}`);
  const title = `${JSON.stringify(text)} is ${percent(logprob)} likely\nLikeliest: ${others.join(" · ")}`;
  return html("span", { "data-doubt": doubt, title }, text);
}

export class Source {
  node = html("p", { class: "source", dir: "auto" });
  /** It says in full what a token's tooltip says, for a finger or the keyboard. */
  details = html("p", { class: "token-details", "aria-live": "polite" });
  hasScores = false;
  #chosen;

  constructor() {
    this.node.addEventListener("click", ({ target }) => {
      this.#choose(target === this.#chosen ? null : target.closest("[data-doubt]"));
    });
    this.node.addEventListener("keydown", (event) => this.#move(event));
  }

  add(piece) {
    if (piece.logprob === undefined) return this.node.append(piece.text);
    this.node.append(shaded(piece));
    this.node.tabIndex = 0;
    this.hasScores = true;
  }

  #move(event) {
    const { firstElementChild: first, lastElementChild: last } = this.node;
    const destinations = {
      ArrowRight: this.#chosen?.nextElementSibling ?? first,
      ArrowLeft: this.#chosen?.previousElementSibling ?? last,
      Home: first,
      End: last,
      Escape: null,
    };
    if (!(event.key in destinations) || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#choose(destinations[event.key]);
    this.#chosen?.scrollIntoView({ block: "nearest" });
  }

  #choose(token) {
    this.#chosen?.classList.remove("chosen");
    this.#chosen = token;
    token?.classList.add("chosen");
    this.details.textContent = token?.title ?? "";
  }
}
