// Keeps the page's state across a reload. It goes to the tab's `sessionStorage`, which can be written as the page
// closes but holds only a few megabytes, so each data URL in it goes to IndexedDB and leaves its key behind.

const STORED_AS = `tapetum-chat ${location.pathname}`;
/** It is set while the page is open, so only a duplicate of an open tab finds it. */
const IS_OPEN = `${STORED_AS} is open`;
const URL_FIELDS = ["url", "image"];
const STORE = "files";
/** Nothing tells a closed tab from a reloading one, so its files stay until a later visit finds them this old. */
const KEPT_MS = 7 * 24 * 60 * 60 * 1000;

/** The key of each data URL that is stored. A key is a time and a random number. */
let keys = new Map();

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function openDatabase() {
  const opening = indexedDB.open("tapetum");
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  return outcome(opening);
}

/** It is `undefined` where the browser stores nothing. Files are then missing after a reload, and say so. */
const database = await openDatabase().catch(() => undefined);

const files = (mode) => database.transaction(STORE, mode).objectStore(STORE);

/** Throws if the state is too large to keep. */
export function saveState(state) {
  const usedKeys = new Map();
  const replaceUrl = (field, value) => {
    if (!URL_FIELDS.includes(field) || value === undefined) return value;
    if (!usedKeys.has(value)) usedKeys.set(value, keys.get(value) ?? [Date.now(), Math.random()]);
    return usedKeys.get(value);
  };
  sessionStorage.setItem(STORED_AS, JSON.stringify(state, replaceUrl));

  const added = [...usedKeys].filter(([url]) => !keys.has(url));
  const removed = [...keys].filter(([url]) => !usedKeys.has(url));
  keys = usedKeys;
  if (!database || added.length + removed.length === 0) return;
  const store = files("readwrite");
  for (const [url, key] of added) store.put(url, key);
  for (const [, key] of removed) store.delete(key);
  // Left to itself, a transaction commits only if the page lives to see its requests succeed.
  store.transaction.commit();
}

const readUrl = async (key) => database && outcome(files("readonly").get(key)).catch(() => undefined);

async function restoreUrl(holder, field) {
  const key = holder[field];
  const url = await readUrl(key);
  holder[field] = url;
  if (url !== undefined) keys.set(url, key);
}

/** Returns whether this tab has been copied from one that is open. */
function markAsOpen() {
  const isDuplicate = sessionStorage.getItem(IS_OPEN) !== null;
  const mark = () => sessionStorage.setItem(IS_OPEN, "");
  mark();
  addEventListener("pageshow", mark);
  addEventListener("pagehide", () => sessionStorage.removeItem(IS_OPEN));
  return isDuplicate;
}

/** Gives `null` in a new tab. A data URL that is no longer stored is `undefined`. */
export async function loadState() {
  if (database) files("readwrite").delete(IDBKeyRange.upperBound([Date.now() - KEPT_MS]));
  const isDuplicate = markAsOpen();
  const reads = [];
  const state = JSON.parse(sessionStorage.getItem(STORED_AS), function (field, value) {
    if (URL_FIELDS.includes(field)) reads.push(restoreUrl(this, field));
    return value;
  });
  await Promise.all(reads);
  if (isDuplicate && state) {
    // Either tab may delete its files, so this one stores its own.
    keys = new Map();
    saveState(state);
  }
  return state;
}
