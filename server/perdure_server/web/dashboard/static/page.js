// Conveniences. Every page works without them.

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

// A filter that is not set stays out of the URL.
for (const form of document.querySelectorAll("form.filters")) {
  form.addEventListener("formdata", ({ formData }) => {
    const entries = [...formData];
    for (const [name] of entries) formData.delete(name);
    for (const [name, value] of entries) if (value) formData.append(name, value);
  });
}

// Of two buttons in one form, only one may need a field: rejecting takes a reason, and approving doesn't.
document.addEventListener("click", ({ target }) => {
  for (const button of target.form?.querySelectorAll("[data-requires]") ?? []) {
    target.form.elements[button.dataset.requires].required = button === target;
  }
});

// What an action did is told once, and not again after a reload.
const url = new URL(location);
if (url.searchParams.has("done")) {
  url.searchParams.delete("done");
  history.replaceState(null, "", url);
}

// A graph that is wider than its frame opens where the run is.
const canvas = document.querySelector(".canvas");
const busy = canvas?.querySelector(".node.FAILED, .node:not(.COMPLETED, .SKIPPED, .SUSPENDED)") ?? canvas?.querySelector(".node");
if (busy) {
  const [frame, node] = [canvas, busy].map((each) => each.getBoundingClientRect());
  canvas.scrollTo(node.x - frame.x - (frame.width - node.width) / 2, node.y - frame.y - (frame.height - node.height) / 2);
}
