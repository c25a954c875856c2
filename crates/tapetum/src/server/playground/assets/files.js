// Files that are dropped, pasted or picked.

import { byId } from "./dom.js";

/** The server judges a file by its bytes. This only keeps an archive or the like from being read into memory. */
const mayBeRead = (file) => /^(image\/|video\/|application\/(pdf|octet-stream)$|$)/.test(file.type);

/** The word by which the server's errors know the file. It also decides the type of its part. */
export function kindOf(file) {
  if (file.type === "application/pdf") return "file";
  return file.type.startsWith("video/") ? "video" : "picture";
}

export function readFile(file) {
  return new Promise((resolve, reject) => {
    if (!mayBeRead(file)) throw new Error(`${file.name} is not a picture, a PDF or a video.`);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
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
  addEventListener("paste", (event) => intercept(event, event.clipboardData));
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
