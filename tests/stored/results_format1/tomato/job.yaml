job: tomato
camera: {fx: 300, fy: 300, cx: 150, cy: 65}
