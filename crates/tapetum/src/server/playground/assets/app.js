// The conversation, and what each control does to it.

import { Answer } from "./answer.js";
import { call, streamChat } from "./api.js";
import { forgetBudget, onBudgetChange } from "./budget.js";
import { copyText } from "./clipboard.js";
import { byId, html } from "./dom.js";
import { kindOf, onFiles, readFile } from "./files.js";
import { savedKey } from "./key.js";
import { Picture } from "./picture.js";
import { Preview } from "./preview.js";
import { clearProblem, showProblem } from "./problem.js";
import { chatBody } from "./request.js";
import { KEY_VARIABLE, asCurl, asPython } from "./snippets.js";

const message = byId("message");

let turns = [];
let attached = [];
let answering = null; // The AbortController of the answer that is streaming.

const draft = () => ({ role: "user", text: message.value, pictures: attached });
const hasDraft = () => message.value.trim() !== "" || attached.length > 0;
const preview = new Preview(() => [...turns, draft()]);

function setAttached(pictures) {
  attached = pictures;
  byId("tray").replaceChildren(...pictures.map((picture) => picture.figure));
}

function detach(picture) {
  setAttached(attached.filter((other) => other !== picture));
  clearProblem("action");
  preview.redraw();
  message.focus();
}

async function attach(files) {
  clearProblem("action");
  for (const file of files) {
    try {
      const picture = new Picture(file.name, kindOf(file), await readFile(file), detach);
      setAttached([...attached, picture]);
      preview.redraw();
    } catch (error) {
      showProblem("action", error.message);
    }
  }
  message.focus();
}

function setAnswering(controller) {
  answering = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) message.focus();
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
}

async function send() {
  if (answering || !hasDraft()) return;
  const question = draft();
  const body = chatBody([...turns, question]);
  const answer = new Answer(body.response_format !== undefined);
  const asked = html(
    "article",
    { class: "user", "aria-label": "Question" },
    html("div", { class: "pictures" }, ...question.pictures.map((picture) => picture.figure)),
    html("p", { dir: "auto" }, question.text),
  );

  turns.push(question, answer);
  byId("transcript").append(asked, answer.article);
  byId("scroller").scrollTop = 0; // It is laid out from the bottom, and so follows the answer from here.
  message.value = "";
  setAttached([]);
  setAnswering(new AbortController());
  const { signal } = answering;
  try {
    for await (const chunk of streamChat(body, signal)) answer.take(chunk);
    answer.end();
  } catch (error) {
    answer.end(signal.aborted ? "stopped" : "failed");
    if (!answer.text && turns.includes(answer)) {
      // Nothing came of the question, so it goes back to be edited.
      turns.splice(-2);
      asked.remove();
      answer.article.remove();
      message.value = [question.text, message.value].filter(Boolean).join("\n");
      setAttached([...question.pictures, ...attached]);
    }
    if (!signal.aborted) throw error;
  } finally {
    setAnswering(null);
    preview.recount();
  }
}

function newChat() {
  answering?.abort();
  turns = [];
  byId("transcript").replaceChildren();
  preview.redraw();
  message.focus();
}

function copy(language, write) {
  const copied = hasDraft() || turns.length === 0 ? [...turns, draft()] : turns.slice(0, -1);
  const needsKey = savedKey() !== null;
  if (!copyText(write(new URL("v1", location.href).href, chatBody(copied), needsKey))) {
    throw new Error("The browser did not allow the copy.");
  }
  byId("copied").textContent = `Copied as ${language}.${needsKey ? ` It reads the key from ${KEY_VARIABLE}.` : ""}`;
}

async function listModels() {
  const { data } = await call("v1/models");
  byId("model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
  preview.redraw();
}

/** Runs an action of the user's, and shows why it failed. */
async function attempt(action) {
  clearProblem("action");
  try {
    await action();
  } catch (error) {
    showProblem("action", error.message);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(send);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  attempt(send);
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") answering?.abort();
});
byId("stop").addEventListener("click", () => answering?.abort());
byId("new-chat").addEventListener("click", () => attempt(newChat));
byId("copy-curl").addEventListener("click", () => attempt(() => copy("curl", asCurl)));
byId("copy-python").addEventListener("click", () => attempt(() => copy("Python", asPython)));
byId("show-settings").addEventListener("click", ({ currentTarget: button }) => {
  button.ariaExpanded = button.ariaExpanded !== "true";
});
byId("model").addEventListener("change", () => {
  clearProblem("action");
  forgetBudget();
  preview.redraw();
});
for (const id of ["pages", "fps"]) byId(id).addEventListener("change", () => preview.redraw());
for (const field of [message, byId("system")]) {
  // While an answer streams the conversation is not whole, and its end brings a count anyway.
  field.addEventListener("input", () => answering || preview.recount());
}
onBudgetChange(() => preview.redraw());
onFiles(attach);
attempt(listModels);
