import { keepFresh, loadFold } from "./live.js";
import { askToGive, askToLift } from "./orders.js";

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("loopstop-theme", root.dataset.theme);
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  const { match, effect, lift, about, more } = button.dataset;
  if (match) askToGive(effect, JSON.parse(match));
  else if (lift) askToLift(lift, button.textContent, about);
  else if (more) loadFold(button.closest("details"), more, button);
  else if ("close" in button.dataset) button.closest("dialog").close();
  else if (button.id === "theme") switchTheme();
});

// `toggle` does not bubble.
document.addEventListener(
  "toggle",
  ({ target }) => target.open && target.dataset.src && loadFold(target, target.dataset.src),
  true,
);

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  const search = document.querySelector("input[type=search]");
  if (search) search.focus();
  else location.assign("/sessions#search");
});

if (location.hash === "#search") {
  document.querySelector("input[type=search]")?.focus();
  history.replaceState(null, "", location.pathname + location.search);
}

// Empty fields would only clutter the address. For loops, an empty `since` means all of history.
document.querySelector("form[role=search]")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

keepFresh();
