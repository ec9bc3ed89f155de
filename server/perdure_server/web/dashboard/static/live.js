// Fetches the page again and again, and changes its [data-live] parts in place, so that focus, scrolling
// and half-typed text stay.

const LEAST_PAUSE = 1000;
const OFFLINE_PAUSE = 3000;
const LONGEST_PAUSE = 30_000;
// The pause is this many times as long as the server worked, which bounds what an open page costs it.
const PAUSE_PER_WORK = 40;

const button = document.querySelector("#live");
let isWanted = true;
let isOffline = false;
let timer;

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("input, textarea, select") || old.isEqualNode(fresh)) return;

  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && name !== "open") old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

// A child with an id is matched by that, and is never moved, which would take the focus from it.
function morphChildren(old, fresh) {
  const freshIds = new Set([...fresh.children].map(idOf));
  for (const child of [...old.children]) {
    if (idOf(child) && !freshIds.has(idOf(child))) child.remove();
  }

  const kept = new Map([...old.children].filter(idOf).map((child) => [idOf(child), child]));
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const twin = kept.get(idOf(child));
    while (twin && next && next !== twin) next = dropped(next);

    if (next && next.nodeName === child.nodeName && idOf(next) === idOf(child)) {
      morph(next, child);
      next = next.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
  while (next) next = dropped(next);
}

function idOf(node) {
  return node.getAttribute?.("id") ?? null;
}

function dropped(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

// Text that is selected is about to be copied.
function isHeld() {
  return !isWanted || !getSelection().isCollapsed;
}

function show() {
  button.textContent = button.dataset.state = isHeld() ? "Paused" : isOffline ? "Offline" : "Live";
}

// Returns how long the server worked.
async function update() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(LONGEST_PAUSE) });
  // The key was revoked, or what the page shows was deleted. A reload says which.
  if (response.redirected || response.status === 404) location.reload();
  if (response.redirected || !response.ok) throw new Error(response.statusText);

  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!isHeld()) {
    for (const part of document.querySelectorAll("[data-live]")) morph(part, page.getElementById(part.id));
  }
  return Number(response.headers.get("Server-Timing")?.match(/page;dur=(\d+)/)?.[1] ?? 0);
}

async function tick() {
  if (!isWanted || document.hidden) return;

  const work = await update().catch(() => null);
  isOffline = work === null;
  show();
  tickAfter(isOffline ? OFFLINE_PAUSE : work * PAUSE_PER_WORK);
}

function tickAfter(pause) {
  clearTimeout(timer);
  timer = setTimeout(tick, Math.min(Math.max(pause, LEAST_PAUSE), LONGEST_PAUSE));
}

if (button) {
  button.hidden = false;
  button.addEventListener("click", () => {
    isWanted = isHeld();
    getSelection().removeAllRanges();
    show();
    tick();
  });
  document.addEventListener("visibilitychange", tick);
  document.addEventListener("selectionchange", show);
  show();
  tickAfter(0);
}
