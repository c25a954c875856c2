// The question that is being written: its text, and the tray of its files.

import { Attachment } from "./attachment.js";
import { byId } from "./dom.js";
import { mayBeRead, onFiles } from "./files.js";
import { clearProblem, showProblem } from "./problem.js";

export const message = byId("message");

let attached = [];
let filesChanged = () => {};

export const refusedFiles = () => attached.filter(({ refusal }) => refusal !== undefined);

/** The turn that would be sent now. */
export const draft = () => ({
  role: "user",
  text: message.value,
  attachments: attached.filter(({ refusal }) => refusal === undefined),
  leftOut: refusedFiles().map(({ name }) => name),
});

export const hasDraft = () => message.value.trim() !== "" || attached.length > 0;

export function showRefusals() {
  const refused = refusedFiles();
  showProblem("files", refused.map(({ refusal }) => refusal).join("\n"));
  refused.at(-1)?.figure.scrollIntoView({ block: "nearest" });
}

function setAttached(attachments) {
  attached = attachments;
  for (const attachment of attached) attachment.removeButton.onclick = () => detach(attachment);
  byId("tray").replaceChildren(...attached.map(({ figure }) => figure));
  showRefusals();
}

function detach(attachment) {
  clearProblem("action");
  setAttached(attached.filter((other) => other !== attachment));
  filesChanged();
  message.focus();
}

/** A file is in the tray before it has been read, so that no question can leave without it. */
function attach(files) {
  const others = files.filter((file) => !mayBeRead(file));
  showProblem("action", others.map(({ name }) => `${name} is not a picture, a PDF or a video.`).join("\n"));
  setAttached([...attached, ...files.filter(mayBeRead).map(Attachment.ofFile)]);
  byId("tray").lastChild?.scrollIntoView({ block: "nearest" });
  filesChanged();
  message.focus();
}

export function onFilesChange(changed) {
  filesChanged = changed;
  onFiles(attach);
}

/** After a change of the model or of how files are read, each may look different or be accepted. */
export function eraseDrawings() {
  for (const attachment of attached.filter(({ url }) => url !== undefined)) attachment.erase();
  showRefusals();
}

export function clearDraft() {
  message.value = "";
  setAttached([]);
}

/** Puts a question in front of whatever has been written since. */
export function giveBack({ text, attachments }) {
  message.value = [text, message.value].filter(Boolean).join("\n");
  for (const attachment of attachments.filter(({ url }) => url === undefined)) {
    attachment.refuse(`The browser no longer has ${attachment.name}. Add it again.`);
  }
  setAttached([...attachments, ...attached]);
}

/** Unlike `draft`, it has the refused files too, and no drawings. */
export const savedDraft = () => ({
  text: message.value,
  attachments: attached.map(({ name, kind, url }) => ({ name, kind, url })),
});
