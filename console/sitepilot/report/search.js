// Hides the rows of the task table that do not contain every word of the search text.
const input = document.getElementById("task-search");
const rows = [...document.querySelectorAll("#tasks tbody tr")];
input.hidden = false;
input.addEventListener("input", () => {
  const terms = input.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const text = row.textContent.toLowerCase();
    row.hidden = !terms.every((term) => text.includes(term));
  }
  const matchCount = rows.filter((row) => !row.hidden).length;
  document.getElementById("task-count").value = `${matchCount} of ${rows.length} rows`;
});
