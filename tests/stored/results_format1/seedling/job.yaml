job: seedling
tray: {rows: 2, columns: 4, corners: [[0, 0], [900, 0], [900, 600], [0, 600]]}
leave_out: [{box: [500, 500, 600, 600]}]
