pattern: [attention]
