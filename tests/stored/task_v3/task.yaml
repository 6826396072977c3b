# Simulated. It has the keys that version 3 of the task file added: `masks` and `override_mpp`.
synthetic: true
table: labels.csv
columns: {slide: slide, patient: patient}
slides: slides/
masks: {path: regions/, classes: [Tumor, -Necrosis, 2], tissue_only: true, others: detect}
mpp: 0.25
override_mpp: true
targets:
  - {column: label, kind: binary}
split: {folds: 2}
