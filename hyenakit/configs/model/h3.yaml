pattern: [h3]
