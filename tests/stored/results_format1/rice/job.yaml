job: rice
limits: {broken: 20}
