const MOST_OPEN_NOTES = 4;

function scoresCard(task, column) {
  const entries = entriesOf(column);
  const mark = (entry) => [markTag(entry.exposure, entry.reason), " ", el("small", entry.reason)];
  const columns = scoreColumns(column, entries, metricName(column.metric), mark);
  const [family] = column.families;
  const pairs = { view: "compare", task: task.title, target: column.title, metric: column.metric };
  return card(
    column.title,
    `${whole(column.n)} tested. 95% intervals: ${column.interval}.${column.lower_is_better ? " Lower is better." : ""}`,
    family && link(pairs, "Compare pairs →"),
    table("scores", "Scores", columns, filtered(entries), "scores"),
    legend(),
    remarks(
      family &&
        `Encoders that share a letter cannot be told apart: ${family.test}, with Holm's correction.`,
      task.notes.length <= MOST_OPEN_NOTES && task.notes,
    ),
    task.notes.length > MOST_OPEN_NOTES &&
      el("details.notes", el("summary", count(task.notes.length, "note")), remarks(task.notes)),
  );
}

function targetsCard(task, { metric }, kept) {
  const own = task.columns.filter((column) => column.metric === metric);
  const rows = unique(own.flatMap((column) => column.entries.map(([row]) => row))).map((row) => ({
    row,
  }));
  const columns = own.map(({ title, digits, entries, lower_is_better: isLowerBetter }) => {
    const byRow = new Map(
      entries.map(([row, [value], , mark]) => [row, { value, mark: board.marks[mark] }]),
    );
    const about = {
      title,
      target: { view: "task", task: task.title, target: title, metric },
      digits,
      isLowerBetter,
    };
    return heatColumn(
      about,
      rows,
      ({ row }) => byRow.get(row)?.value,
      ({ row }) => byRow.get(row)?.mark,
    );
  });
  return (
    own.length > 1 &&
    card(
      "Target by target",
      `${metricName(metric)}. ${SHADING}`,
      null,
      table("targets", "Scores by target", [encoderColumn(), ...columns], kept(rows), "wide"),
    )
  );
}

function biomarkersCard(column, shown) {
  const share = (key, title, i) =>
    numberColumn(
      key,
      title,
      (pair) => pair[i],
      (value) => `${fixed(value, 1)}%`,
      { descending: true },
    );
  const name = (key, title, i, kind) =>
    textColumn(
      key,
      title,
      (pair) => nameOf(pair[i]),
      (pair) => rowLink(pair[i]),
      kind,
    );
  const columns = [
    name("a", "Encoder", 0, "name"),
    name("b", "Against", 1),
    share("better", "Better on", 2),
    share("worse", "Worse on", 3),
  ];
  const pairs = column.biomarkers.filter(([a, b]) => shown.has(a) || shown.has(b));
  const text = `Shares of biomarkers, by a ${column.biomarkerTest} at ${board.level}. Not adjusted, and not used to rank.`;
  return (
    column.biomarkerTest &&
    card("Biomarker by biomarker", text, null, table("biomarkers", "Biomarkers", columns, pairs))
  );
}

function sitesCard(lines) {
  const question = (key, title, hint) => ({
    key,
    title,
    hint,
    kind: "score",
    descending: true,
    by: (line) => line[key]?.[0],
    cell: (line) => withInterval(line[key] ?? [], 3),
  });
  const target = (line) => [
    breakable(line.target),
    " ",
    el("small", `${metricName(line.metric)}, by ${line.by}`),
  ];
  const columns = [
    encoderColumn(),
    textColumn("target", "Target", (line) => line.target, target),
    question("sites mixed", "Sites mixed"),
    question("sites held out", "Sites held out", "No site is on both sides of a fold"),
    question("label from site", "Label from site", "The score of the site alone, with no image"),
    question("site from embedding", "Site from embedding", "AUROC"),
  ];
  const text =
    "A score that falls when sites are held out was partly owed to the site. Beside it: how well " +
    "the site alone predicts the label, and how well the embedding predicts the site (AUROC).";
  const sorted = [...lines].sort((a, b) => byName(a.by + a.target, b.by + b.target));
  return card("Site effects", text, null, table("sites", "Site effects", columns, sorted));
}

function cromaCard(lines) {
  const figure = (title) => ({
    key: title,
    title,
    kind: "number",
    descending: true,
    by: (line) => (/\d/.test(line[title]) ? parseFloat(line[title]) : undefined),
    cell: (line) => line[title] || NONE,
  });
  const target = (line) => [breakable(line.Target), " ", el("small", `by ${line.By}`)];
  const columns = [
    encoderColumn(),
    textColumn("target", "Target", (line) => line.Target, target),
    ...["CRoMa", "Worst tenth", "Cases that count"].map(figure),
  ];
  return card("Robustness", board.cromaNote, null, table("croma", "Robustness", columns, lines));
}
