pattern: [hyena, h3, attention, hyena]
