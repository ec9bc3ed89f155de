// Fetches the page repeatedly, and updates its [data-live] elements in place, so that focus, scroll position
// and half-typed text are kept.

const LEAST_PAUSE = 1000;
const OFFLINE_PAUSE = 3000;
const LONGEST_PAUSE = 30_000;
// The pause between fetches is this many times as long as the server took, which bounds the load of an open
// page.
const PAUSE_PER_WORK = 40;

const button = document.querySelector("#live");
let isSwitchedOn = true;
let isOffline = false;
let timer;

// If the update replaces the focused element, or turns it into another, the focus goes to the element that now has its
// meaning.
function morph(old, fresh) {
  const focused = old.contains(document.activeElement) ? document.activeElement : null;
  if (!focused) return morphNode(old, fresh);

  const meaning = meaningOf(focused);
  const alike = () => [...old.querySelectorAll(focused.localName)].filter((each) => meaningOf(each) === meaning);
  const place = alike().indexOf(focused);
  morphNode(old, fresh);
  if (document.activeElement === focused && meaningOf(focused) === meaning) return;

  const found = alike();
  (found[place] ?? found.at(-1))?.focus({ preventScroll: true });
}

function meaningOf(element) {
  const attributes = ["href", "name", "formaction"].map((name) => element.getAttribute(name));
  return JSON.stringify([idOf(element.closest("[id]")), element.form?.getAttribute("action"), ...attributes]);
}

function morphNode(old, fresh) {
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

// Children with an id are matched by id. The child that has the focus is never moved, since moving it would take the
// focus away.
function morphChildren(old, fresh) {
  const freshIds = new Set([...fresh.children].map(idOf));
  for (const child of [...old.children]) {
    if (idOf(child) && !freshIds.has(idOf(child))) child.remove();
  }

  const kept = new Map([...old.children].filter(idOf).map((child) => [idOf(child), child]));
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = kept.get(idOf(child));
    while (match?.isConnected && next && next !== match && !next.contains(document.activeElement)) {
      next = removeAndAdvance(next);
    }
    if (match && next !== match) next = old.insertBefore(match, next);

    if (next && next.nodeName === child.nodeName && idOf(next) === idOf(child)) {
      morphNode(next, child);
      next = next.nextSibling;
    } else {
      old.insertBefore(child, next);
    }
  }
  while (next) next = removeAndAdvance(next);
}

function idOf(node) {
  return node.getAttribute?.("id") ?? null;
}

function removeAndAdvance(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

// Updates also pause while text is selected, since the user is probably about to copy it, and while runs are ticked,
// since new runs would push those off the page.
function isPaused() {
  return !isSwitchedOn || !getSelection().isCollapsed || tickedRuns().length > 0;
}

function tickedRuns() {
  return document.querySelectorAll("#selection :checked");
}

function showState() {
  button.textContent = button.dataset.state = isPaused() ? "Paused" : isOffline ? "Offline" : "Live";
}

// Fetches and applies the page once. Returns how many milliseconds the server took.
async function update() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(LONGEST_PAUSE) });
  // The key was revoked, or the run or schedule was deleted. Reloading shows the sign-in page or the error.
  if (response.redirected || response.status === 404) location.reload();
  if (response.redirected || !response.ok) throw new Error(response.statusText);

  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // Another tab has signed in to another application.
  if (page.body.dataset.app !== document.body.dataset.app) location.reload();
  else if (!isPaused()) {
    for (const part of document.querySelectorAll("[data-live]")) morph(part, page.getElementById(part.id));
  }
  return Number(response.headers.get("Server-Timing")?.match(/page;dur=(\d+)/)?.[1] ?? 0);
}

async function tick() {
  if (!isSwitchedOn || document.hidden) return;

  const work = await update().catch(() => null);
  isOffline = work === null;
  showState();
  tickAfter(isOffline ? OFFLINE_PAUSE : work * PAUSE_PER_WORK);
}

function tickAfter(pause) {
  clearTimeout(timer);
  timer = setTimeout(tick, Math.min(Math.max(pause, LEAST_PAUSE), LONGEST_PAUSE));
}

if (button) {
  button.hidden = false;
  button.addEventListener("click", () => {
    isSwitchedOn = isPaused();
    getSelection().removeAllRanges();
    for (const box of tickedRuns()) box.checked = false;
    showState();
    tick();
  });
  document.addEventListener("visibilitychange", tick);
  document.addEventListener("selectionchange", showState);
  document.addEventListener("change", showState);
  showState();
  tickAfter(0);
}
