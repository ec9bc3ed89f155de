// This runs before the first paint, so that a chosen theme doesn't flash.
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
