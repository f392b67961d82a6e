// This runs before the first paint, so that a page never flashes in the other theme.
try {
  document.documentElement.dataset.theme = localStorage.getItem("ciel-theme") ?? "";
} catch {
  // Where storage is blocked, the system's theme applies.
}
