// Files that are dropped, pasted or picked.

import { byId } from "./dom.js";

/** The server judges a file by its bytes. This only keeps an archive or the like from being read into memory. */
export const mayBeRead = (file) => /^(image\/|video\/|application\/(pdf|octet-stream)$|$)/.test(file.type);

/** It decides the type of the file's part in a message. */
export function kindOf(file) {
  if (file.type === "application/pdf") return "file";
  return file.type.startsWith("video/") ? "video" : "picture";
}

export function readFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

/** Word and Excel put a picture of what was copied beside its text. */
function isPastedText(clipboard) {
  const text = clipboard.getData("text/plain").trim();
  const markup = clipboard.getData("text/html");
  // A file manager adds the names of the files, and a browser may add the address of a picture.
  const namesTheFiles = [...clipboard.files].every((file) => text.includes(file.name));
  const isPictureAddress = /^\w+:\S+$/.test(text) && /<img\b/i.test(markup);
  return text !== "" && !namesTheFiles && !isPictureAddress;
}

export function onFiles(take) {
  const picker = byId("files");
  byId("pick").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    take([...picker.files]);
    picker.value = ""; // Or the same file could not be picked again.
  });

  const intercept = (event, { files }) => {
    if (files.length === 0) return;
    event.preventDefault();
    take([...files]);
  };
  const highlight = (isOn) => document.body.classList.toggle("dropping", isOn);
  addEventListener("paste", (event) => {
    if (!isPastedText(event.clipboardData)) intercept(event, event.clipboardData);
  });
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    highlight(true);
  });
  addEventListener("dragleave", () => highlight(false));
  addEventListener("drop", (event) => {
    highlight(false);
    intercept(event, event.dataTransfer);
  });
}
