# Grades nuts by size, and sends each to a bin or recirculates it. This job requires a scale.
job: pecan
ignore_classes: []
# These classes are graded by size, as is a model's only class. Class names are case-insensitive.
graded_classes: [qualified, cracked, nut, pecan, walnut, almond, hazelnut, cashew, peanut, bean, coffee]
# These two groups each have their own bin. A class that is in none of the three lists is recirculated.
scrap_classes: [scrap]
uncracked_classes: [backflow, uncracked]
# Stacked nuts are recirculated. `outlines` tests whether their masks overlap; `boxes`, as in the paper, their boxes.
stacked_by: outlines
# Grade 1 is above the first limit, grade 2 above the second, and so on. A size equal to a limit gets the lower grade.
length_mm: [45, 40, 35]
width_mm: [26, 21, 15]
# If length and width give different grades, false assigns the lower grade and true recirculates the nut.
strict: false
# The number of images of each nut. With 3, they are named NAME_1, NAME_2 and NAME_3, and two must agree.
views: 1
