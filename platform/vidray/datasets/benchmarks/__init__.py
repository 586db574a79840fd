"""One module per dataset, with a function per benchmark that reads one official file.

A reader gives each clip its official id and each sample an id that is unique in its benchmark.
`vidray.datasets.official` adds the benchmark's tag and locates the video.
"""

import re

BLANK_PATTERN = re.compile(r"_{3,}")  # The placeholder in a fill-in-the-blank question.
# The question text of multiple-choice items that consist only of candidate captions.
MATCHING_QUESTION = "Which sentence describes the video?"
