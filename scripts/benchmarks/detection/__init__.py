"""How soon the audit convicts real cheats, and how seldom it flags honest miners."""
