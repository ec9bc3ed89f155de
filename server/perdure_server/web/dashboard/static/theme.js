// This runs before the first paint, so that the default theme does not flash before the chosen one.
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
