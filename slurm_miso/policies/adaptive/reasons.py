def for_change(*a): return ""
def Waiting(*a): return {}
