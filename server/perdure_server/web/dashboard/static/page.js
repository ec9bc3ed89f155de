// Small conveniences. Every page works without this script.

const themeButton = document.querySelector("#theme");
themeButton.hidden = false;
themeButton.addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector(".search input");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.select();
  }
});

// Leave empty filters out of the URL.
for (const form of document.querySelectorAll("form.filters")) {
  form.addEventListener("formdata", ({ formData }) => {
    const entries = [...formData];
    for (const [name] of entries) formData.delete(name);
    for (const [name, value] of entries) if (value) formData.append(name, value);
  });
}

// Make a field required only for the button that names it in data-requires: Reject needs a reason, and Approve
// does not.
document.addEventListener("click", ({ target }) => {
  for (const button of target.form?.querySelectorAll("[data-requires]") ?? []) {
    target.form.elements[button.dataset.requires].required = button === target;
  }
});

// Remove the `done` parameter from the URL, so that a reload does not show the notice of an action again.
const url = new URL(location);
if (url.searchParams.has("done")) {
  url.searchParams.delete("done");
  history.replaceState(null, "", url);
}

// Scroll a large graph to its first node that has failed or has not finished.
const canvas = document.querySelector(".canvas");
const busy = canvas?.querySelector(".node.FAILED, .node:not(.COMPLETED, .SKIPPED, .SUSPENDED)") ?? canvas?.querySelector(".node");
if (busy) {
  const [frame, node] = [canvas, busy].map((each) => each.getBoundingClientRect());
  canvas.scrollTo(node.x - frame.x - (frame.width - node.width) / 2, node.y - frame.y - (frame.height - node.height) / 2);
}
