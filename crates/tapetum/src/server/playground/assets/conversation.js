// The turns that have been sent, and the transcript that shows them.

import { Answer } from "./answer.js";
import { Attachment } from "./attachment.js";
import { byId, html } from "./dom.js";

const transcript = byId("transcript");

/** Questions and answers, in turn. */
export const turns = [];

function drawQuestion({ text, attachments, leftOut }) {
  return html(
    "article",
    { class: "user", "aria-label": "Question" },
    html("div", { class: "pictures" }, ...attachments.map(({ figure }) => figure)),
    html("p", { dir: "auto" }, text),
    html("p", { class: "left-out" }, leftOut.length > 0 ? `Left out: ${leftOut.join(", ")}` : ""),
  );
}

export function addExchange(question, answer) {
  turns.push(question, answer);
  transcript.append(drawQuestion(question), answer.article);
  byId("scroller").scrollTop = 0; // It is laid out from the bottom, and so follows the answer from here.
}

export function removeLastExchange() {
  turns.splice(-2);
  for (const article of [...transcript.children].slice(-2)) article.remove();
}

export function clearConversation() {
  turns.length = 0;
  transcript.replaceChildren();
}

export const restoreQuestion = (saved) => ({
  ...saved,
  attachments: saved.attachments.map((attachment) => new Attachment(attachment)),
});

export function restoreConversation(saved) {
  for (let index = 0; index < saved.length; index += 2) {
    addExchange(restoreQuestion(saved[index]), Answer.restore(saved[index + 1]));
  }
}
