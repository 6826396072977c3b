# Simulated. It has the key that version 3 of the task file added: `masks`.
synthetic: true
table: labels.csv
columns: {slide: slide, patient: patient}
slides: slides/
masks: {path: regions/, classes: [Tumor, -Necrosis, 2], tissue_only: true}
targets:
  - {column: label, kind: binary}
split: {folds: 2}
