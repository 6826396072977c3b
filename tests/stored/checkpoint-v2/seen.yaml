table: seen.csv
columns: {slide: slide, patient: patient}
features: {f: seen.npz}
synthetic: true
