job: pecan
decide_at: {y_px: 110}
