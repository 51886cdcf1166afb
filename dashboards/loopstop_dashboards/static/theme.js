// Not a module, so that it runs before the first paint.
try {
  document.documentElement.dataset.theme = localStorage.getItem("loopstop-theme") ?? "";
} catch {
  // Storage is blocked, and the system's choice holds.
}
