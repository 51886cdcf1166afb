// The server renders every page. This fetches the page again, and changes only what differs, so that
// focus, scrolling and open folds stay as they are. Nothing here makes HTML out of a trace's text.

const SECONDS = 2;
const PATIENCE_MS = 15_000;

let timer;
let pointerIsDown = false;

/** The server's HTML, parsed into a document that runs nothing. */
export async function fetchPage(url, headers = {}) {
  const response = await fetch(url, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.redirected) location.reload(); // The sign-in has run out.
  const text = await response.text();
  if (!response.headers.get("content-type")?.startsWith("text/html")) {
    throw new Error(response.headers.get("content-type")?.includes("json") ? JSON.parse(text).detail : text);
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  showLocalTimes(page);
  return page;
}

export function keepFresh() {
  showLocalTimes(document);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  document.addEventListener("pointerdown", () => (pointerIsDown = true));
  for (const name of ["pointerup", "pointercancel"]) document.addEventListener(name, () => (pointerIsDown = false));
  schedule();
}

export async function refresh() {
  clearTimeout(timer);
  try {
    const page = await fetchPage(location.href, { Accept: "text/html" });
    // A proxy's own error page has none of our parts.
    if (!page.getElementById("standing")) throw new Error("not the dashboard");
    // A row must not move between pressing its button and letting go.
    for (const part of pointerIsDown ? [] : document.querySelectorAll("[data-live]")) {
      const fresh = page.getElementById(part.id);
      if (fresh) patch(part, fresh);
    }
    document.getElementById("offline").hidden = true;
  } catch {
    document.getElementById("offline").hidden = false;
  }
  schedule();
}

/** Fill a row of the timeline or, with the button that asked for more, add to it. */
export async function loadFold(details, url, button) {
  const opened = details.querySelector(".opened");
  try {
    const { body } = await fetchPage(url);
    if (button) button.replaceWith(...body.childNodes);
    else opened.replaceChildren(...body.childNodes);
    opened.toggleAttribute("data-paged", Boolean(button));
  } catch (error) {
    if (button) button.textContent = `Try again (${error.message})`;
    else opened.textContent = `This cannot be read just now: ${error.message}`;
  }
}

function schedule() {
  clearTimeout(timer);
  const seconds = Number(document.getElementById("content")?.dataset.live) || SECONDS;
  if (!document.hidden) timer = setTimeout(refresh, seconds * 1000);
}

function patch(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  for (const { name } of [...node.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  if (node.dataset?.src) patchFold(node, fresh);
  else patchChildren(node, fresh);
}

function patchFold(details, fresh) {
  const [summary, freshSummary] = [details, fresh].map((one) => one.querySelector("summary"));
  const hasGrown = summary.textContent !== freshSummary.textContent;
  patch(summary, freshSummary);
  if (hasGrown && details.open && !details.querySelector("[data-paged]")) loadFold(details, details.dataset.src);
}

function patchChildren(node, fresh) {
  const keyOf = (child) => child.id || child.firstElementChild?.id || "";
  const keyed = new Map([...node.children].filter(keyOf).map((child) => [keyOf(child), child]));
  const wanted = new Set([...fresh.children].map(keyOf));
  for (const [key, child] of keyed) if (!wanted.has(key)) child.remove();
  let next = node.firstChild;
  for (const child of [...fresh.childNodes]) {
    const twin = keyOf(child) ? keyed.get(keyOf(child)) : next && !keyOf(next) && next;
    const kept = twin && twin.nodeName === child.nodeName ? twin : child;
    if (kept !== child) patch(kept, child);
    if (kept === next) next = next.nextSibling;
    else place(node, kept, next);
  }
  while (next) {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  }
}

function place(parent, child, before) {
  const focused = child.contains(document.activeElement) && document.activeElement;
  parent.insertBefore(child, before);
  if (focused) focused.focus({ preventScroll: true });
}

function showLocalTimes(page) {
  const today = new Date().toDateString();
  for (const time of page.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const clock = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
    const day = { month: "short", day: "numeric", year: at.getFullYear() === new Date().getFullYear() ? undefined : "numeric" };
    time.title = time.textContent;
    time.textContent = at.toLocaleString([], at.toDateString() === today ? { ...clock, second: "2-digit" } : { ...day, ...clock });
  }
}
