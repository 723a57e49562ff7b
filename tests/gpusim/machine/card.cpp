#include "machine/card.h"

namespace gpusim {

const Card& card() {
  static const Card chosen = [] {
    constexpr Card kCards[] = {{"Simulated A100", 8, 0, 108, 163 << 10},
                               {"Simulated L40S", 8, 9, 142, 99 << 10},
                               {"Simulated H100", 9, 0, 132, 227 << 10},
                               {"Simulated B200", 10, 0, 148, 227 << 10},
                               {"Simulated RTX 5090", 12, 0, 170, 99 << 10}};
    const char *capability = getenv("GPUSIM_SM"), *sms = getenv("GPUSIM_SMS");
    for (Card each : kCards) {
      if (sms) each.sms = atoi(sms);
      if (capability && each.capability() == atoi(capability)) return each;
    }
    throw Fault("GPUSIM_SM is one of 80, 89, 90, 100 and 120");
  }();
  return chosen;
}

}  // namespace gpusim
