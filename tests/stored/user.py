def go_on(messages):
    return "go on"
