const search = document.querySelector("#search");
// The tables are left out: their numbers would match most searches for an id.
const entries = Array.from(document.querySelectorAll("details"), (entry) => {
  const parts = entry.querySelectorAll("summary > *, p:not(.key), dd");
  return [entry, Array.from(parts, (part) => part.textContent).join(" ").toLowerCase()];
});

search.addEventListener("input", () => {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const [entry, text] of entries) entry.hidden = !words.every((word) => text.includes(word));
  const found = entries.filter(([entry]) => !entry.hidden).length;
  document.querySelector("#found").textContent = words.length ? `Matches: ${found.toLocaleString("en")}.` : "";
});
