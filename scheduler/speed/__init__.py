"""How fast a plan should run: the work of its nodes, over the rates of its devices."""
