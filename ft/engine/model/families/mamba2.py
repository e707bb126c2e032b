from ft.engine.model.families.family import Family


class Mamba2(Family):
    norm = "Mamba2RMSNorm"
