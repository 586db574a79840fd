"""Content-neutral questions, whose mean vector retrieval subtracts from each query vector."""

GENERIC_QUESTIONS = (
    "what is happening?",
    "what is shown?",
    "who is this?",
    "where is this?",
    "what is a man doing?",
    "what is a woman doing?",
    "what are people doing?",
    "what is someone talking about?",
    "who is talking?",
    "how many people are there?",
    "what is on the screen?",
    "what color is it?",
    "what is a person holding?",
    "when does it happen?",
    "who is doing something?",
    "what does the video show?",
)
