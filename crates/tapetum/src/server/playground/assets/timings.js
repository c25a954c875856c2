// The line under an answer: its speed, its length, and what else the stream has said about it.

import { counted, grouped } from "./dom.js";

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export class Timings {
  #sentAt = performance.now();
  /** The time and the count of tokens, at the first chunk that had any and at the latest. */
  #first;
  #latest;
  #cacheNote;
  #notes = [];

  take({ choices: [choice], usage, images_shrunk_to_tokens: shrunkTo, videos_cut_to_frames: cutTo }) {
    if (usage?.completion_tokens > (this.#latest?.tokens ?? 0)) {
      this.#latest = { at: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#latest;
    }
    const cached = usage?.prompt_tokens_details?.cached_tokens;
    if (cached) this.#cacheNote = `${grouped(cached)} of ${counted(usage.prompt_tokens, "prompt token")} cached`;
    if (shrunkTo) this.note(`pictures shrunk to ${counted(shrunkTo, "token")}`);
    if (cutTo) this.note(`videos cut to ${counted(cutTo, "frame")}`);
    if (choice?.finish_reason === "length") this.note("cut off at the token limit");
  }

  note(text) {
    this.#notes.push(text);
  }

  toString() {
    if (!this.#first) return "";
    const parts = [`First token in ${duration(this.#first.at - this.#sentAt)}`];
    const seconds = (this.#latest.at - this.#first.at) / 1000;
    if (seconds > 0) parts.push(`${((this.#latest.tokens - this.#first.tokens) / seconds).toFixed(1)} tokens/s`);
    parts.push(counted(this.#latest.tokens, "token"), ...this.#notes);
    if (this.#cacheNote) parts.push(this.#cacheNote);
    return parts.join(" · ");
  }
}
