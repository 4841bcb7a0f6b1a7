pattern: [hyena]
