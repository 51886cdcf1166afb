// The dialogs that give and lift orders, through the same API as the commands.

import { fetchPage, refresh } from "./live.js";

const PARTS = ["session", "service", "agent", "user", "resource"];
const ROUTES = { kill: "kills", pause: "pauses", exempt: "exemptions" };
const VERBS = { kill: "Kill", pause: "Pause", exempt: "Exempt" };
const TYPING_MS = 200;

const giving = document.querySelector("#give form");
const lifting = document.querySelector("#lift form");
// A text field drops line breaks, which a session's id may hold, so the name that a button gave is kept whole.
let given = {};
let previews = 0;
let typing;

export function askToGive(effect, match) {
  giving.reset();
  giving.elements.effect.value = effect;
  given = {};
  for (const [name, value] of Object.entries(match)) {
    giving.elements[name].value = value;
    given[name] = { value, shown: giving.elements[name].value };
  }
  show(giving);
  giving.elements[Object.keys(match).length ? "reason" : "service"].focus();
  reflect();
}

export function askToLift(order, verb, about) {
  lifting.reset();
  lifting.dataset.order = order;
  lifting.querySelector("h1").textContent = `${verb} this order?`;
  lifting.querySelector(".about").textContent = about;
  lifting.elements.go.textContent = verb;
  show(lifting);
}

function show(form) {
  form.querySelector(".trouble").textContent = "";
  form.closest("dialog").showModal();
}

function chosen() {
  const { elements } = giving;
  if (elements.scope.value === "all") return { all: true };
  const valueOf = (name) => (given[name]?.shown === elements[name].value ? given[name].value : elements[name].value.trim());
  return Object.fromEntries(PARTS.map((name) => [name, valueOf(name)]).filter(([, value]) => value));
}

async function reflect() {
  const { effect, parts, go, seconds } = giving.elements;
  const match = chosen();
  const isEmpty = !Object.keys(match).length;
  parts.hidden = parts.disabled = Boolean(match.all);
  go.textContent = VERBS[effect.value] + (match.all ? " everything" : "");
  go.classList.toggle("danger", effect.value === "kill");
  go.disabled = isEmpty;
  // A pause always has an end.
  seconds.options[0].disabled = effect.value === "pause";
  if (seconds.options[0].disabled && !seconds.value) seconds.selectedIndex = 1;

  const number = ++previews;
  const shown = isEmpty
    ? ["Say whom it is for, to see what it would reach."]
    : await fetchPage(`/reach?${new URLSearchParams(match)}`).then(
        (page) => [...page.body.childNodes],
        (error) => [error.message],
      );
  if (number === previews) document.getElementById("preview").replaceChildren(...shown);
}

async function send(form, method, path, body) {
  const headers = { "Loopstop-Dashboard": "1", "Content-Type": "application/json" };
  form.elements.go.disabled = true;
  try {
    const response = await fetch(`/api/v1/${path}`, { method, headers, body: body && JSON.stringify(body) });
    const answer = await response.json();
    if (response.ok) return answer;
    form.querySelector(".trouble").textContent = `Nothing was changed: ${answer.detail}`;
  } catch {
    form.querySelector(".trouble").textContent = "The server did not answer. See under Orders whether this took effect.";
  } finally {
    form.elements.go.disabled = false;
  }
}

giving?.addEventListener("input", ({ target }) => {
  if (target.name === "reason") return;
  clearTimeout(typing);
  if (target.type === "radio") reflect();
  else typing = setTimeout(reflect, TYPING_MS);
});

giving?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { effect, reason, seconds } = giving.elements;
  const match = chosen();
  if (match.resource) {
    const [key, ...value] = match.resource.split("=");
    match.resource = { [key]: value.join("=") };
  }
  const lasting = { [effect.value === "pause" ? "seconds" : "expires_in_seconds"]: Number(seconds.value) || null };
  const order = await send(giving, "POST", ROUTES[effect.value], { match, reason: reason.value, author: "dashboard", ...lasting });
  if (order) location.assign(`/order?id=${order.id}`);
});

lifting?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const reason = lifting.elements.reason.value.trim();
  const query = new URLSearchParams({ author: "dashboard", ...(reason && { reason }) });
  if (await send(lifting, "DELETE", `orders/${lifting.dataset.order}?${query}`)) {
    lifting.closest("dialog").close();
    refresh();
  }
});
