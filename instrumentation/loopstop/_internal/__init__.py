"""Not public: anything here may change in any release."""
