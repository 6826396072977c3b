const taskOptions = () => board.tasks.map((task) => [task.title, titled(task)]);
const chosenTask = (title) => board.tasks.find((task) => task.title === title);

function chosenColumn(task, { target, metric }) {
  const named = task.columns.filter((column) => column.title === target);
  const own = named.length ? named : task.columns;
  return (
    own.find((column) => column.metric === metric) ?? own.find((column) => column.ranked) ?? own[0]
  );
}

function columnChoices(task, column) {
  const targets = unique(task.columns.map((each) => each.title)).map((title) => [title, title]);
  const metrics = task.columns.filter((each) => each.title === column.title);
  const options = metrics.map(({ metric }) => [metric, metricName(metric)]);
  return [
    targets.length > 1 &&
      choice("Target", targets, column.title, (target) => ({ ...state(), target })),
    options.length > 1 &&
      choice("Metric", options, column.metric, (metric) => ({ ...state(), metric })),
  ];
}

function entriesOf(column) {
  return column.entries.map(([row, score, letters, mark, rank]) => {
    const { state: exposure, reason } = board.marks[mark];
    return { row, score, letters, exposure, reason, rank };
  });
}

function taskView(wanted) {
  const task = chosenTask(wanted.task);
  if (!task) return taskListView();
  const column = chosenColumn(task, wanted);
  const facts = [
    task.patients && count(task.patients, "patient"),
    task.source.length ? `From ${task.source.join(", ")}` : "Source not stated",
    task.seeds,
  ];
  const choose = choice("Task", taskOptions(), task.title, (next) => ({
    view: "task",
    task: next,
  }));
  return {
    title: task.title,
    isSimulated: task.synthetic,
    top: [
      heading(
        link({ view: "task" }, "← All tasks"),
        [task.title, simulatedTag(task.synthetic)],
        facts,
        task.description,
      ),
      controls(choose, column && columnChoices(task, column), rowFilters()),
      task.caveat && caveat(task.caveat),
      task.siteWarnings.map((text) => caveat(text)),
    ],
    body() {
      const commands = task.commands.map(([row, command]) => ({ row, command }));
      const shown = new Set(
        filtered(column ? entriesOf(column) : commands).map((each) => each.row),
      );
      const kept = (items) => items.filter((item) => shown.has(item.row));
      return [
        column
          ? [
              scoresCard(task, column),
              targetsCard(task, column, kept),
              biomarkersCard(column, shown),
            ]
          : remarks(task.notes),
        task.sites.length > 0 && sitesCard(kept(task.sites)),
        task.croma.length > 0 && cromaCard(kept(task.croma)),
        task.analyses.length > 0 &&
          card(
            "Clinical analyses",
            null,
            null,
            task.analyses.map((text) => el("pre", { tabindex: "0" }, text)),
          ),
        card(
          "Reproduce",
          REPRODUCING,
          null,
          table(
            "commands",
            "Commands",
            [encoderColumn(), commandColumn()],
            kept(commands),
            "commands",
          ),
        ),
      ];
    },
  };
}

function taskListView() {
  const first = (task) => chosenColumn(task, {});
  const best = (task) => {
    const column = first(task);
    if (!column) return NONE;
    const [row, [value]] = column.entries[0];
    return [
      rowLink(row),
      " ",
      el("small", `${fixed(value, column.digits)} ${metricName(column.metric)}, ${column.title}`),
    ];
  };
  const columns = [
    textColumn("task", "Task", (task) => task.title, taskLink, "name"),
    textColumn(
      "source",
      "Source",
      (task) => task.source.join(", "),
      (task) => task.source.join(", ") || NONE,
    ),
    numberColumn("patients", "Patients", (task) => task.patients, whole, { descending: true }),
    numberColumn(
      "targets",
      "Targets",
      (task) => unique(task.columns.map((c) => c.title)).length,
      whole,
    ),
    numberColumn("encoders", "Encoders", (task) => task.commands.length, whole),
    { title: "Best score", kind: "text", cell: best },
  ];
  const body = () => {
    const matches = matcher();
    return el(
      "section.card",
      table(
        "list",
        "Tasks",
        columns,
        board.tasks.filter((task) => matches(task.title)),
      ),
    );
  };
  return {
    title: "Tasks",
    isSimulated: board.tasks.every((task) => task.synthetic),
    top: [
      heading("What the encoders were asked", "Tasks", [count(board.tasks.length, "task")]),
      controls(search("Task")),
    ],
    body,
  };
}
