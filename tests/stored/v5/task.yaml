name: sample
synthetic: true
table: labels.csv
columns: {slide: slide, patient: patient}
features: {f: {path: embeddings.csv, ids: case, values: f0..f3, per: patient}}
targets: [{column: label, kind: binary}]
split: {files: splits}
